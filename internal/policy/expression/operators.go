package expression

import (
	"math/big"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
)

// The functions in this file replace CEL's operators. They are exact on numbers, and fail on operands of different types.

func newOperandError(left, right ref.Val) ref.Val {
	return newErrorValue("the operator does not apply to %s and %s", left.Type().TypeName(), right.Type().TypeName())
}

func add(left, right ref.Val) ref.Val {
	if x, y := getRat(left), getRat(right); x != nil && y != nil {
		return newNumber(new(big.Rat).Add(x, y))
	} else if adder, isAdder := left.(traits.Adder); isAdder {
		return adder.Add(right)
	}
	return newOperandError(left, right)
}

func subtract(left, right ref.Val) ref.Val {
	if x, y := getRat(left), getRat(right); x != nil && y != nil {
		return newNumber(new(big.Rat).Sub(x, y))
	} else if subtractor, isSubtractor := left.(traits.Subtractor); isSubtractor {
		return subtractor.Subtract(right)
	}
	return newOperandError(left, right)
}

func multiply(left, right ref.Val) ref.Val {
	if x, y := getRat(left), getRat(right); x != nil && y != nil {
		return newNumber(new(big.Rat).Mul(x, y))
	}
	return newOperandError(left, right)
}

// divide does not truncate, so that the result is the same for the JSON numbers 550 and 550.0.
func divide(left, right ref.Val) ref.Val {
	switch x, y := getRat(left), getRat(right); {
	case x == nil || y == nil:
		return newOperandError(left, right)
	case y.Sign() == 0:
		return newErrorValue("division by zero")
	default:
		return newNumber(new(big.Rat).Quo(x, y))
	}
}

func computeRemainder(left, right ref.Val) ref.Val {
	quotient := divide(left, right)
	if types.IsError(quotient) {
		return quotient
	}
	return subtract(left, multiply(right, quotient.ConvertToType(types.IntType)))
}

func negate(value ref.Val) ref.Val { return multiply(types.IntNegOne, value) }

// newComparison returns an ordering operator. accepts receives -1, 0 or 1.
func newComparison(accepts func(order int) bool) func(left, right ref.Val) ref.Val {
	return func(left, right ref.Val) ref.Val {
		if comparer, isComparer := left.(traits.Comparer); isComparer {
			if order, isOrdered := comparer.Compare(right).(types.Int); isOrdered {
				return types.Bool(accepts(int(order)))
			}
		}
		if x, y := getRat(left), getRat(right); x != nil && y != nil {
			return types.Bool(accepts(x.Cmp(y)))
		}
		return newOperandError(left, right)
	}
}

// isEqual fails if the types differ, unless one is null: an upstream may read "5" as 5, or ["a"] as "a".
func isEqual(left, right ref.Val) ref.Val {
	switch {
	case types.IsError(right): // a list element
		return right
	case left.Type().TypeName() == right.Type().TypeName(), left == types.NullValue, right == types.NullValue:
		return types.Equal(left, right)
	}
	if x, y := getRat(left), getRat(right); x != nil && y != nil {
		return types.Bool(x.Cmp(y) == 0)
	}
	return newOperandError(left, right)
}

func isNotEqual(left, right ref.Val) ref.Val {
	result := isEqual(left, right)
	if equal, isBool := result.(types.Bool); isBool {
		return !equal
	}
	return result
}

// isMember implements the in operator. For a list, it is the disjunction of isEqual over the elements.
func isMember(value, container ref.Val) ref.Val {
	switch container := container.(type) {
	case traits.Mapper:
		return container.Contains(value)
	case traits.Lister:
		var result ref.Val = types.False
		for element := range iterateElements(container) {
			if equal := isEqual(value, element); equal == types.True {
				return equal
			} else if equal != types.False {
				result = equal
			}
		}
		return result
	}
	return newOperandError(value, container)
}
