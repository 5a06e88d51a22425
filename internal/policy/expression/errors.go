package expression

import (
	"errors"
	"fmt"
	"strings"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/interpreter"
)

// valueFreeError is an evaluation error whose text contains no argument value.
type valueFreeError string

func (e valueFreeError) Error() string { return string(e) }

// newErrorValue returns a CEL error that describeError reports unchanged, so values must not derive from the call's arguments.
func newErrorValue(format string, values ...any) ref.Val {
	return types.WrapErr(valueFreeError(fmt.Sprintf(format, values...)))
}

var errCostExceeded = valueFreeError(fmt.Sprintf("the cost exceeds the limit of %d", maxCost))

// describeError adds the position to an evaluation error. It replaces cel-go's messages, which can quote an argument:
// a decision's explanation is stored unencrypted.
func (p *Program) describeError(err error) error {
	if _, isCanceled := errors.AsType[interpreter.EvalCancelledError](err); isCanceled {
		return errCostExceeded
	}
	message := "a value is invalid or out of range"
	key, isMissingKey := strings.CutPrefix(err.Error(), "no such key: ")
	switch valueFree, isValueFree := errors.AsType[valueFreeError](err); {
	case isValueFree:
		message = string(valueFree)
	case isMissingKey && p.referencesField(key):
		message = fmt.Sprintf("the field %q is absent", key)
	case isMissingKey:
		message = "a field is absent"
	case strings.HasPrefix(err.Error(), "no such overload"), strings.HasSuffix(err.Error(), "expected iterable type"):
		message = "a value has an unexpected type"
	}
	if failure, isCELError := errors.AsType[*types.Err](err); isCELError && failure.NodeID() != 0 {
		return p.newNodeError(failure.NodeID(), message)
	}
	return errors.New(message)
}
