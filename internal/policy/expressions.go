package policy

import (
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"slices"

	exact "github.com/shopspring/decimal"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/policy/expression"
)

// parseExpression compiles conditions.expression into a predicate that has no field.
func parseExpression(path string, raw jsontext.Value) (predicate, error) {
	source, err := readStrings(path, raw, false)
	if err != nil {
		return predicate{}, err
	}
	program, err := expression.CompileCondition(source[0])
	return predicate{operator: expressionHolds, program: program, text: source[0]}, wrapCompileError(path, err)
}

// compileAmount compiles an expression that yields a number.
func compileAmount(path, source string) (*expression.Program, error) {
	program, err := expression.CompileAmount(source)
	return program, wrapCompileError(path, err)
}

func wrapCompileError(path string, err error) error {
	if err == nil {
		return nil
	}
	return apierror.InvalidField(path, "is invalid: "+err.Error())
}

// getProgram returns the compiled conditions.expression, or nil.
func (c *criteria) getProgram() *expression.Program {
	if index := slices.IndexFunc(c.predicates, func(p predicate) bool { return p.program != nil }); index >= 0 {
		return c.predicates[index].program
	}
	return nil
}

// mayRead reports whether conditions.expression can depend on a variable or its field.
func (c *criteria) mayRead(path ...string) bool {
	program := c.getProgram()
	return program != nil && program.MayRead(path...)
}

// newExpressionInput returns the variables for the selected tool, without arguments.
func (s *evalContext) newExpressionInput() *expression.Input {
	values := &s.attributes.values
	risk := Risk(values[riskLevel])
	return &expression.Input{
		Caller: expression.Caller{
			ActorType: values[actorType], AgentID: values[agentID], UserID: values[userID], TokenID: values[tokenID], Groups: s.attributes.groups.ListNames(),
		},
		Context: expression.Context{ProjectID: values[projectID], RoutineID: values[routineID], IssueID: values[issueID], GatewayID: values[gatewayID]},
		Tool: expression.Tool{
			Name: values[toolName], ApplicationKey: values[applicationKey], ApplicationID: values[applicationID], ConnectionID: values[connectionID],
			CatalogEntryID: values[catalogEntryID], ProviderType: values[providerType], RiskLevel: string(risk), IsWrite: risk.IsWrite(), IsDestructive: risk.IsDestructive(),
		},
		Now: s.attributes.now,
	}
}

func (a *callArguments) getInput() *expression.Input {
	if a.input == nil {
		a.input = a.evalContext.newExpressionInput()
		a.input.Arguments = a.raw
	}
	return a.input
}

func (a *callArguments) evaluateCondition(program *expression.Program) (bool, error) {
	return program.EvaluateCondition(a.getInput())
}

func (a *callArguments) evaluateAmount(program *expression.Program) (exact.Decimal, error) {
	return program.EvaluateAmount(a.getInput())
}

// getListingInput returns the variables of a listing, in which the arguments are unknown.
func (s *evalContext) getListingInput() *expression.Input {
	if s.listingInput == nil {
		s.listingInput = s.newExpressionInput()
		s.listingInput.ArgumentsUnknown = true
	}
	return s.listingInput
}

// evaluateCondition tries both results of an expression that depends on the arguments.
func (a *symbolicArguments) evaluateCondition(program *expression.Program) (bool, error) {
	holds, err := program.EvaluateCondition(a.evalContext.getListingInput())
	if errors.Is(err, expression.ErrArgumentsUnknown) {
		return a.getChoice(program) == 1, nil
	}
	return holds, err
}

func (*symbolicArguments) evaluateAmount(*expression.Program) (exact.Decimal, error) {
	return exact.Decimal{}, nil
}

// appendExpressionKey appends the listing's result of c's expression to a cache key, if that result can differ between tools.
func (s *evalContext) appendExpressionKey(key []byte, c *criteria) []byte {
	if !c.mayRead("tool") {
		return key
	}
	holds, err := c.getProgram().EvaluateCondition(s.getListingInput())
	return fmt.Appendf(key, "%t %t %t", holds, err == nil, errors.Is(err, expression.ErrArgumentsUnknown))
}
