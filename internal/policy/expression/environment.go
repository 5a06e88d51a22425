package expression

import (
	"reflect"
	"sync"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/ext"

	"toolgate/internal/policy/shellscript"
)

const maxNestingDepth = 64

// stringExtensions are the functions of ext.Strings that run in linear time and space.
var stringExtensions = []string{"charAt", "lowerAscii", "upperAscii", "split", "substring", "trim"}

// getEnvironment builds the environment on first use, so that it does not delay the start of a process.
var getEnvironment = sync.OnceValues(func() (*cel.Env, error) {
	extended, err := cel.NewEnv(ext.Strings())
	if err != nil {
		return nil, err
	}
	options := []cel.EnvOption{
		cel.OptionalTypes(cel.OptionalTypesVersion(1)), ext.Bindings(), cel.EnableErrorOnBadPresenceTest(true), cel.ParserRecursionLimit(maxNestingDepth),
		ext.NativeTypes(ext.ParseStructTags(true), reflect.TypeFor[Caller](), reflect.TypeFor[Context](), reflect.TypeFor[Tool](),
			reflect.TypeFor[URL](), reflect.TypeFor[shellscript.Command]()),
		cel.Variable("args", cel.MapType(cel.StringType, cel.DynType)),
		cel.Variable("caller", cel.ObjectType("expression.Caller")),
		cel.Variable("context", cel.ObjectType("expression.Context")),
		cel.Variable("tool", cel.ObjectType("expression.Tool")),
		cel.Variable("now", cel.TimestampType),
		cel.Function("number", cel.Overload("number", []*cel.Type{cel.DynType}, cel.DynType, cel.UnaryBinding(convertToNumber))),
	}
	for _, name := range stringExtensions {
		options = append(options, cel.FunctionDecls(extended.Functions()[name]))
	}
	env, err := cel.NewEnv(options...)
	if err != nil {
		return nil, err
	}
	return env.Extend(declareFunctions(env.CELTypeAdapter())...)
})
