package expression

import (
	"iter"
	"slices"
	"strings"

	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
)

// One unit of cost is about one step of the interpreter.
const (
	maxCost      = 1_000_000
	bytesPerCost = 16 // for a function that scans a string
)

// costEstimator charges a call by the sizes of its operands. cel-go's own model charges 1 if an operand's static type is dyn, as every argument's is.
type costEstimator struct{}

func (costEstimator) CallCost(function, _ string, operands []ref.Val, result ref.Val) *uint64 {
	cost := 1
	namespace, _, _ := strings.Cut(function, ".")
	for _, operand := range operands {
		switch {
		case slices.Contains(parsingNamespaces, namespace):
			cost += measureValue(operand, maxCost) * bytesPerCost
		case function == operators.Equals, function == operators.NotEquals, function == operators.In && operand.Type() != types.MapType:
			cost += measureValue(operand, maxCost)
		case function == operators.Add:
			cost += measureShallow(operand)
		default:
			cost += measureScalar(operand)
		}
	}
	if list, isList := result.(traits.Lister); isList && function != operators.Add && function != "orValue" {
		cost += measureShallow(list)
	}
	return new(uint64(cost))
}

func measureScalar(value ref.Val) int {
	switch value := value.(type) {
	case types.String:
		return len(value) / bytesPerCost
	case types.Bytes:
		return len(value) / bytesPerCost
	case rational:
		return bytesPerCost + (value.value.Num().BitLen()+value.value.Denom().BitLen())/8
	}
	return 0
}

// measureShallow returns 0 for a comprehension's accumulator, which is appended to in place.
func measureShallow(value ref.Val) int {
	_, isAccumulator := value.(traits.MutableLister)
	if list, isList := value.(traits.Lister); isList && !isAccumulator {
		return int(list.Size().(types.Int))
	}
	return measureScalar(value)
}

// measureValue returns the cost of a deep traversal. It stops once that exceeds limit, since shared elements can make it exponential.
func measureValue(value ref.Val, limit int) int {
	cost := 1 + measureScalar(value)
	switch container := value.(type) {
	case *types.Optional:
		if container.HasValue() {
			cost += measureValue(container.GetValue(), limit-cost)
		}
	case traits.Iterable:
		for element := range iterateElements(container) {
			if cost > limit {
				break
			}
			cost += measureValue(element, limit-cost)
			if mapper, isMap := value.(traits.Mapper); isMap {
				cost += measureValue(mapper.Get(element), limit-cost)
			}
		}
	}
	return cost
}

// iterateElements yields the elements of a list, or the keys of a map.
func iterateElements(container traits.Iterable) iter.Seq[ref.Val] {
	return func(yield func(ref.Val) bool) {
		for iterator := container.Iterator(); iterator.HasNext() == types.True && yield(iterator.Next()); {
		}
	}
}
