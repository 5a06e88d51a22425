package expression

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"regexp/syntax"
	"strings"
	"time"
	_ "time/tzdata" // a host may have no time zone database

	"cel.dev/cel-go/common/functions"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/overloads"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/interpreter"
)

const maxRegexpInstructions = 2000

var binaryOverrides = map[string]functions.BinaryOp{
	operators.Add: add, operators.Subtract: subtract, operators.Multiply: multiply, operators.Divide: divide, operators.Modulo: computeRemainder,
	operators.Equals: isEqual, operators.NotEquals: isNotEqual, operators.In: isMember,
	operators.Less:          newComparison(func(order int) bool { return order < 0 }),
	operators.LessEquals:    newComparison(func(order int) bool { return order <= 0 }),
	operators.Greater:       newComparison(func(order int) bool { return order > 0 }),
	operators.GreaterEquals: newComparison(func(order int) bool { return order >= 0 }),
}

// The conversions are overridden because the checker can bind the int overload to an operand such as args.amount * 2, which may be a rational.
var unaryOverrides = map[string]functions.UnaryOp{
	operators.Negate: negate, "number": convertToNumber, overloads.TypeConvertTimestamp: convertToTimestamp,
	overloads.TypeConvertInt:      func(value ref.Val) ref.Val { return value.ConvertToType(types.IntType) },
	overloads.TypeConvertString:   func(value ref.Val) ref.Val { return value.ConvertToType(types.StringType) },
	overloads.TypeConvertDuration: func(value ref.Val) ref.Val { return value.ConvertToType(types.DurationType) },
}

var timeFields = map[string]func(time.Time) int{
	overloads.TimeGetFullYear: time.Time.Year, overloads.TimeGetDate: time.Time.Day,
	overloads.TimeGetHours: time.Time.Hour, overloads.TimeGetMinutes: time.Time.Minute, overloads.TimeGetSeconds: time.Time.Second,
	overloads.TimeGetMonth:        func(t time.Time) int { return int(t.Month()) - 1 },
	overloads.TimeGetDayOfYear:    func(t time.Time) int { return t.YearDay() - 1 },
	overloads.TimeGetDayOfMonth:   func(t time.Time) int { return t.Day() - 1 },
	overloads.TimeGetDayOfWeek:    func(t time.Time) int { return int(t.Weekday()) },
	overloads.TimeGetMilliseconds: func(t time.Time) int { return t.Nanosecond() / int(time.Millisecond) },
}

// overrideCall is the decorator that replaces standard functions. It converts literals, loads time zones
// and compiles patterns, so that an invalid one fails compilation and evaluation does no I/O.
func (p *Program) overrideCall(node interpreter.InterpretableV2) (interpreter.InterpretableV2, error) {
	call, isCall := node.(interpreter.InterpretableCall)
	if !isCall {
		return node, nil
	}
	name, operands := call.Function(), call.Args()
	binary, err := binaryOverrides[name], error(nil)
	switch {
	case unaryOverrides[name] != nil:
		node, err = newUnaryCall(call, unaryOverrides[name])
	case timeFields[name] != nil && len(operands) == 2:
		binary, err = newTimeAccessor(timeFields[name], getConstant(operands[1]))
	case name == overloads.Matches:
		node, err = newMatchCall(call)
	case patternValidators[name] != nil:
		err = validateLiterals(operands[1], patternValidators[name])
	}
	if err != nil {
		return nil, p.newNodeError(call.ID(), err.Error())
	}
	if binary != nil {
		node = &binaryCall{InterpretableCall: call, left: operands[0], right: operands[1], apply: binary}
	}
	return node, nil
}

// getConstant returns nil if node is not a constant.
func getConstant(node interpreter.InterpretableV2) ref.Val {
	if constant, isConstant := node.(interpreter.InterpretableConst); isConstant {
		return constant.Value()
	}
	return nil
}

// validateLiterals validates node if it is a string literal, and the literals in it if it is a list.
func validateLiterals(node interpreter.InterpretableV2, validate func(string) error) (err error) {
	if list, isList := node.(interpreter.InterpretableConstructor); isList {
		for _, element := range list.InitVals() {
			err = cmp.Or(err, validateLiterals(element, validate))
		}
	} else if text, isString := getConstant(node).(types.String); isString {
		if err = validate(string(text)); err != nil {
			err = fmt.Errorf("%q: %w", text, err)
		}
	}
	return err
}

func newUnaryCall(call interpreter.InterpretableCall, apply functions.UnaryOp) (interpreter.InterpretableV2, error) {
	operand := getConstant(call.Args()[0])
	if operand == nil {
		return interpreter.NewCall(call.ID(), call.Function(), "", call.Args(), func(operands ...ref.Val) ref.Val { return apply(operands[0]) }), nil
	}
	result := apply(operand)
	if failure, isError := result.(*types.Err); isError {
		return nil, failure
	}
	return interpreter.NewConstValue(call.ID(), result), nil
}

// binaryCall evaluates two operands, and charges their cost before it calls apply. cel-go's calls charge afterwards.
type binaryCall struct {
	interpreter.InterpretableCall
	left, right interpreter.InterpretableV2
	apply       functions.BinaryOp
	repeatCount int // charges the cost this many additional times
}

func (c *binaryCall) Eval(variables interpreter.Activation) ref.Val {
	return interpreter.EvalActivation(variables, c.Exec)
}

func (c *binaryCall) Exec(frame *interpreter.ExecutionFrame) ref.Val {
	left := c.left.Exec(frame)
	if types.IsUnknownOrError(left) {
		return left
	}
	right := c.right.Exec(frame)
	if types.IsUnknownOrError(right) {
		return right
	}
	for range 1 + c.repeatCount {
		frame.CostTracker().EvalBinary(frame, c.ID(), c, left, right, nil)
	}
	return types.LabelErrNode(c.ID(), c.apply(left, right))
}

// convertToTimestamp also accepts a date, as its start in UTC.
func convertToTimestamp(value ref.Val) ref.Val {
	if text, isString := value.(types.String); isString && len(text) == len(time.DateOnly) {
		value = text + "T00:00:00Z"
	}
	if result := value.ConvertToType(types.TimestampType); !types.IsError(result) {
		return result
	}
	return newErrorValue("a timestamp must have the form 2030-01-31T12:00:00Z, 2030-01-31T13:00:00+01:00 or 2030-01-31")
}

func newTimeAccessor(getField func(time.Time) int, zone ref.Val) (functions.BinaryOp, error) {
	name, isLiteral := zone.(types.String)
	if !isLiteral {
		return nil, errors.New("the time zone must be a string literal")
	}
	location, err := loadLocation(string(name))
	return func(value, _ ref.Val) ref.Val {
		timestamp, isTimestamp := value.(types.Timestamp)
		if !isTimestamp {
			return newErrorValue("expected a timestamp, not %s", value.Type().TypeName())
		}
		return types.Int(getField(timestamp.In(location)))
	}, err
}

// loadLocation accepts an IANA name or an offset such as +02:00. It rejects Local, which can differ between replicas.
func loadLocation(name string) (*time.Location, error) {
	if parsed, err := time.Parse("-07:00", name); err == nil {
		_, offset := parsed.Zone()
		return time.FixedZone(name, offset), nil
	}
	location, err := time.LoadLocation(name)
	if err != nil || strings.HasPrefix(strings.ToLower(name), "local") {
		return nil, fmt.Errorf("%q is not a time zone such as Europe/Berlin or +02:00", name)
	}
	return location, nil
}

func newMatchCall(call interpreter.InterpretableCall) (interpreter.InterpretableV2, error) {
	source, isLiteral := getConstant(call.Args()[1]).(types.String)
	if !isLiteral {
		return nil, errors.New("the pattern must be a string literal")
	}
	tree, err := syntax.Parse(string(source), syntax.Perl)
	if err != nil {
		return nil, err
	}
	compiled, err := syntax.Compile(tree.Simplify())
	if err != nil || len(compiled.Inst) > maxRegexpInstructions {
		return nil, fmt.Errorf("the pattern exceeds %d instructions", maxRegexpInstructions)
	}
	pattern, err := regexp.Compile(string(source))
	match := func(value, _ ref.Val) ref.Val {
		text, isString := value.(types.String)
		if !isString {
			return newErrorValue("expected a string, not %s", value.Type().TypeName())
		}
		return types.Bool(pattern.MatchString(string(text)))
	}
	return &binaryCall{InterpretableCall: call, left: call.Args()[0], right: interpreter.NewConstValue(call.ID(), types.NullValue), apply: match, repeatCount: len(compiled.Inst) / 2}, err
}
