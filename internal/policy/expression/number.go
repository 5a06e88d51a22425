package expression

import (
	"errors"
	"fmt"
	"math"
	"math/big"
	"reflect"
	"regexp"
	"strconv"
	"sync"

	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/overloads"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"github.com/shopspring/decimal"
)

const (
	maxNumberLength = 400  // of a number's text, and the maximum of its exponent
	maxNumberBits   = 4096 // of a numerator or a denominator
	maxAmountDigits = 100  // on each side of the decimal point
	roundedDigits   = 34   // fraction digits of a rational that has no finite decimal form
)

// rational is an exact number that is not an int64. It replaces CEL's double.
type rational struct{ value *big.Rat }

// newNumber returns a types.Int if value is one, so that equal numbers have one representation.
func newNumber(value *big.Rat) ref.Val {
	switch {
	case value.IsInt() && value.Num().IsInt64():
		return types.Int(value.Num().Int64())
	case max(value.Num().BitLen(), value.Denom().BitLen()) > maxNumberBits:
		return newErrorValue("a number exceeds %d bits", maxNumberBits)
	}
	return rational{value}
}

func parseNumber(text string) ref.Val {
	if integer, err := strconv.ParseInt(text, 10, 64); err == nil {
		return types.Int(integer)
	}
	if len(text) <= maxNumberLength {
		if parsed, err := decimal.NewFromString(text); err == nil && -maxNumberLength <= parsed.Exponent() && parsed.Exponent() <= maxNumberLength {
			return newNumber(parsed.Rat())
		}
	}
	return newErrorValue("a value is not a decimal number with at most %d characters and an exponent within ±%[1]d", maxNumberLength)
}

// convertToNumber implements number(x).
func convertToNumber(value ref.Val) ref.Val {
	if text, isString := value.(types.String); isString {
		return parseNumber(string(text))
	}
	if exact := getRat(value); exact != nil {
		return newNumber(exact)
	}
	return newErrorValue("%s cannot be converted to a number", value.Type().TypeName())
}

// getRat returns nil if value is not a number. The caller must not modify the result.
func getRat(value ref.Val) *big.Rat {
	switch number := value.(type) {
	case types.Int:
		return new(big.Rat).SetInt64(int64(number))
	case types.Uint:
		return new(big.Rat).SetUint64(uint64(number))
	case rational:
		return number.value
	}
	return nil
}

func convertToDecimal(value *big.Rat) decimal.Decimal {
	digits, isFinite := value.FloatPrec()
	if !isFinite {
		digits = roundedDigits
	}
	return decimal.NewFromBigRat(value, int32(digits))
}

func convertToAmount(value ref.Val) (decimal.Decimal, error) {
	exact := getRat(value)
	if exact == nil {
		return decimal.Decimal{}, fmt.Errorf("the result must be a number, not %s", value.Type().TypeName())
	}
	amount := convertToDecimal(exact)
	if exponent := int(amount.Exponent()); -exponent > maxAmountDigits || amount.NumDigits()+exponent > maxAmountDigits {
		return decimal.Decimal{}, fmt.Errorf("the result has more than %d digits before or after the decimal point", maxAmountDigits)
	}
	return amount, nil
}

func (rational) Type() ref.Type { return types.DoubleType }

func (r rational) Value() any { return r.value }

func (r rational) Equal(other ref.Val) ref.Val {
	exact := getRat(other)
	return types.Bool(exact != nil && r.value.Cmp(exact) == 0)
}

func (rational) ConvertToNative(reflect.Type) (any, error) {
	return nil, errors.New("a rational has no native type")
}

func (r rational) ConvertToType(target ref.Type) ref.Val {
	switch target {
	case types.IntType, types.UintType:
		return newNumber(new(big.Rat).SetInt(new(big.Int).Quo(r.value.Num(), r.value.Denom())))
	case types.StringType:
		return types.String(convertToDecimal(r.value).String())
	case types.TypeType:
		return types.DoubleType
	}
	return newErrorValue("a number cannot be converted to %s", target.TypeName())
}

var getDecimalLiteralPattern = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?`) })

// rewriteDoubles replaces each literal such as 0.1, which the parser rounded to a float64, with number("0.1"),
// and double(x) with number(x). The result type of number is dyn, so the type checker accepts any mix of integers and decimals.
func rewriteDoubles(tree *ast.AST, source string) {
	factory, lastID, characters := ast.NewExprFactory(), ast.MaxID(tree), []rune(source)
	ast.PostOrderVisit(tree.Expr(), ast.NewExprVisitor(func(node ast.Expr) {
		if call := node.AsCall(); call.FunctionName() == overloads.TypeConvertDouble && !call.IsMemberFunction() {
			node.SetKindCase(factory.NewCall(node.ID(), "number", call.Args()...))
		}
		rounded, isDouble := node.AsLiteral().(types.Double)
		if !isDouble {
			return
		}
		offsets, _ := tree.SourceInfo().GetOffsetRange(node.ID())
		text := getDecimalLiteralPattern().FindString(string(characters[offsets.Start:]))
		if math.Signbit(float64(rounded)) {
			text = "-" + text
		}
		lastID++
		node.SetKindCase(factory.NewCall(node.ID(), "number", factory.NewLiteral(lastID, types.String(text))))
	}))
}
