package cli

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"strings"

	"toolgate/internal/platform/jsonapi"
)

const (
	argumentsHelp     = "Pass a string argument as name=text, and any other type as name:=JSON. --args sets the initial JSON object."
	argumentsFlagHelp = "the arguments as a `JSON` object, @file, or - for standard input"
)

// readArguments merges the name=value pairs into the JSON object that argsFlag specifies. It returns nil if both are empty.
func readArguments(ctx context.Context, env *Env, argsFlag string, pairs []string) (_ jsontext.Value, err error) {
	text := argsFlag
	if path, isFile := strings.CutPrefix(argsFlag, "@"); isFile || argsFlag == "-" {
		if text, err = env.Term.ReadFile(ctx, path); err != nil {
			return nil, err
		}
	} else if argsFlag == "" && len(pairs) == 0 {
		return nil, nil
	} else if argsFlag == "" {
		text = "{}"
	}
	fields := map[string]jsontext.Value{}
	if err := json.Unmarshal([]byte(text), &fields); err != nil || fields == nil {
		if syntaxErr, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
			return nil, newExitError(exitUsage, "--args is not valid JSON at byte offset %d: %v", syntaxErr.ByteOffset, syntaxErr.Err)
		}
		return nil, newExitError(exitUsage, "--args must be a JSON object")
	}
	if err := addPairs(fields, pairs); err != nil {
		return nil, err
	}
	return jsonapi.Marshal(fields)
}

func addPairs(fields map[string]jsontext.Value, pairs []string) error {
	for _, pair := range pairs {
		name, text, found := strings.Cut(pair, "=")
		name, isJSON := strings.CutSuffix(name, ":")
		switch {
		case jsontext.Value(pair).Kind() == '{':
			return newExitError(exitUsage, "pass each value as name=text or name:=JSON; pass a complete JSON object of call arguments with --args")
		case !found || name == "":
			return newExitError(exitUsage, "%q is neither name=text nor name:=JSON", pair)
		case !isJSON:
			fields[name] = jsonapi.MustMarshal(text)
		case jsontext.Value(text).IsValid():
			fields[name] = jsontext.Value(text)
		default:
			return newExitError(exitUsage, "the value after %s:= is not valid JSON; for a string, use %[1]s=", name)
		}
	}
	return nil
}
