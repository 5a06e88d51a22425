// Package expression compiles and evaluates the CEL expressions of policies. Evaluation does no I/O, is bounded in cost, and is exact on numbers.
package expression

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"unicode/utf8"
	"weak"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common"
	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"github.com/shopspring/decimal"
)

const maxSourceLength = 4096

// ErrArgumentsUnknown is returned if the result depends on the arguments, and the Input has none.
var ErrArgumentsUnknown = errors.New("the result depends on the arguments")

// Program is a compiled expression. It is immutable and safe for concurrent use.
type Program struct {
	program    cel.Program
	resultType *types.Type
	tree       *ast.AST
	references [][]string // each variable that is read, followed by its selected fields
}

// CompileCondition compiles an expression that yields a bool. An error gives the line and column.
func CompileCondition(source string) (*Program, error) {
	return compileWithResult(source, "a bool", types.BoolKind)
}

// CompileAmount compiles an expression that yields a number. An error gives the line and column.
func CompileAmount(source string) (*Program, error) {
	return compileWithResult(source, "a number", types.IntKind, types.UintKind, types.DoubleKind)
}

func compileWithResult(source, expected string, kinds ...types.Kind) (*Program, error) {
	p, err := compileCached(source)
	if err != nil {
		return nil, err
	}
	if kind := p.resultType.Kind(); kind != types.DynKind && !slices.Contains(kinds, kind) {
		return nil, fmt.Errorf("line 1, column 1: the result must be %s, not %s", expected, cel.FormatCELType(p.resultType))
	}
	return p, nil
}

// livePrograms maps a source to the weak.Pointer of its Program, so that a configuration change recompiles only new expressions.
var livePrograms sync.Map

func compileCached(source string) (*Program, error) {
	if cached, found := livePrograms.Load(source); found {
		if p := cached.(weak.Pointer[Program]).Value(); p != nil {
			return p, nil
		}
	}
	p, err := compile(source)
	if err == nil {
		pointer := weak.Make(p)
		livePrograms.Store(source, pointer)
		runtime.AddCleanup(p, func(key string) { livePrograms.CompareAndDelete(key, pointer) }, source)
	}
	return p, err
}

func compile(source string) (*Program, error) {
	if utf8.RuneCountInString(source) > maxSourceLength {
		return nil, fmt.Errorf("the length exceeds %d characters", maxSourceLength)
	}
	env, err := getEnvironment()
	if err != nil {
		return nil, err
	}
	tree, issues := env.Parse(source)
	if issues.Err() == nil {
		rewriteDoubles(tree.NativeRep(), source)
		tree, issues = env.Check(tree)
	}
	if issues.Err() != nil {
		first := issues.Errors()[0]
		return nil, newPositionError(first.Location, strings.TrimSuffix(first.Message, " (in container '')"))
	}
	p := &Program{resultType: tree.OutputType(), tree: tree.NativeRep(), references: listReferences(tree.NativeRep())}
	p.program, err = env.Program(tree, cel.CostTracking(costEstimator{}), cel.CostLimit(maxCost), cel.CustomDecoratorV2(p.overrideCall))
	return p, err
}

func (p *Program) newNodeError(nodeID int64, message string) error {
	return newPositionError(p.tree.SourceInfo().GetStartLocation(nodeID), message)
}

func newPositionError(location common.Location, message string) error {
	return fmt.Errorf("line %d, column %d: %s", max(location.Line(), 1), max(location.Column(), 0)+1, message)
}

// EvaluateCondition evaluates a program from CompileCondition. An error never contains an argument value.
func (p *Program) EvaluateCondition(input *Input) (bool, error) {
	result, err := p.evaluate(input)
	if err != nil {
		return false, err
	}
	holds, isBool := result.(types.Bool)
	if !isBool {
		return false, fmt.Errorf("the result must be a bool, not %s", result.Type().TypeName())
	}
	return bool(holds), nil
}

// EvaluateAmount evaluates a program from CompileAmount. The result may be negative. An error never contains an argument value.
func (p *Program) EvaluateAmount(input *Input) (decimal.Decimal, error) {
	result, err := p.evaluate(input)
	if err != nil {
		return decimal.Decimal{}, err
	}
	return convertToAmount(result)
}

func (p *Program) evaluate(input *Input) (ref.Val, error) {
	if cached, found := input.results[p]; found {
		return cached.value, cached.err
	}
	value, _, err := p.program.Eval(input)
	if err != nil {
		err = p.describeError(err)
	} else if types.IsUnknown(value) {
		err = ErrArgumentsUnknown
	}
	if input.results == nil {
		input.results = map[*Program]result{}
	}
	input.results[p] = result{value, err}
	return value, err
}

type result struct {
	value ref.Val
	err   error
}

// GetSyntaxTree returns the checked tree, which the caller must not modify.
func (p *Program) GetSyntaxTree() *ast.AST { return p.tree }
