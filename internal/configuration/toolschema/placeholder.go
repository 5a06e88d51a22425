package toolschema

import (
	"cmp"
	"crypto/sha256"
	"encoding/json/jsontext"
	"errors"
	"math/big"
	"regexp/syntax"
	"slices"
	"strconv"
	"strings"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"github.com/santhosh-tekuri/jsonschema/v6/kind"

	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

const (
	// maxPlaceholderRounds bounds the validations of one result. Each round resolves one keyword, or one level of required members.
	maxPlaceholderRounds = 8
	// maxPlaceholderLength bounds a placeholder for minLength or pattern.
	maxPlaceholderLength = 256
)

var (
	placeholdersByType   = map[string]string{"null": "null", "number": "0", "integer": "0", "boolean": "false", "array": "[]", "object": "{}", "string": `"` + redact.Marker + `"`}
	placeholdersByFormat = map[string]string{
		"email": "redacted@redacted.invalid", "hostname": "redacted.invalid", "uri": "https://redacted.invalid/", "uri-reference": "redacted", "iri": "https://redacted.invalid/",
		"uuid": "00000000-0000-0000-0000-000000000000", "date": "1970-01-01", "time": "00:00:00Z", "date-time": "1970-01-01T00:00:00Z", "duration": "P0D", "ipv4": "0.0.0.0", "ipv6": "::",
	}
)

// FitMaskedResult returns the masked tool result, with a placeholder for each masked value of structuredContent that the outputSchema
// of definition rejects. isValid is false if the original result satisfies that schema, and no placeholders make the masked one satisfy it.
func FitMaskedResult(definition, original, masked jsontext.Value) (_ jsontext.Value, isValid bool) {
	schema := getCompiledOutput(parseNode(definition).get("outputSchema"))
	if schema == nil {
		return masked, true
	}
	result := parseNode(masked)
	content := result.get("structuredContent")
	if content == nil || schema.runValidator(content.encode()) == nil {
		return masked, true
	}
	fitter := placeholderFitter{root: content, rounds: map[*node]int{}, schema: schema}
	if fitter.run() {
		return result.encode(), true
	}
	originalContent := parseNode(original).get("structuredContent")
	return masked, originalContent == nil || schema.runValidator(originalContent.encode()) != nil
}

// getCompiledOutput compiles an outputSchema as strict clients do, with format assertions. It returns nil if there is none to compile.
func getCompiledOutput(outputSchema *node) *Schema {
	if outputSchema.getKind() != '{' {
		return nil
	}
	walkSchemas(outputSchema, expandNullable)
	encoded := outputSchema.encode()
	key := sha256.Sum256(append([]byte("output"), encoded...))
	schema, isCached := cache.Get(key)
	if !isCached {
		compiler := jsonschema.NewCompiler()
		compiler.AssertFormat()
		schema, _ = compileWith(compiler, encoded) // a client cannot compile it either
		cache.Add(key, schema)
	}
	if schema.compiled == nil {
		return nil
	}
	return schema
}

// placeholderFitter replaces masked values in root until schema accepts it. It changes no other value.
type placeholderFitter struct {
	schema *Schema
	root   *node
	round  int
	rounds map[*node]int // the round in which each placeholder was last replaced
}

func (f *placeholderFitter) run() (isValid bool) {
	for f.round = 1; f.round <= maxPlaceholderRounds; f.round++ {
		err := f.schema.runValidator(f.root.encode())
		if failure, isInvalid := errors.AsType[*jsonschema.ValidationError](err); !isInvalid || !f.replaceInvalidValues(failure) {
			return err == nil
		}
	}
	return false
}

func (f *placeholderFitter) replaceInvalidValues(failure *jsonschema.ValidationError) (isChanged bool) {
	for _, cause := range failure.Causes {
		isChanged = f.replaceInvalidValues(cause) || isChanged
	}
	value := f.root.findDescendant(failure.InstanceLocation)
	lastRound, isPlaceholder := f.rounds[value]
	if value == nil || lastRound == f.round || !isPlaceholder && (value.kind != '"' || !strings.Contains(value.getString(), redact.Marker)) {
		return isChanged
	}
	placeholder := buildPlaceholder(value, failure.ErrorKind)
	if placeholder == nil {
		return isChanged
	}
	*value, f.rounds[value] = *placeholder, f.round
	return true
}

// findDescendant returns nil if path does not exist.
func (n *node) findDescendant(path []string) *node {
	for _, name := range path {
		if index, err := strconv.Atoi(name); err == nil && index >= 0 && index < len(n.getItems()) {
			n = n.items[index]
		} else {
			n = n.get(name)
		}
	}
	return n
}

// buildPlaceholder returns a replacement for value that satisfies the keyword of violation, or nil.
// It is derived from the schema and the masked value only, so it reveals nothing of the original.
func buildPlaceholder(value *node, violation jsonschema.ErrorKind) *node {
	switch v := violation.(type) {
	case *kind.Type:
		if slices.Contains(v.Want, "null") {
			return parseNode(jsontext.Value("null"))
		}
		return parseNode(jsontext.Value(placeholdersByType[v.Want[0]]))
	case *kind.Format:
		return newString(cmp.Or(placeholdersByFormat[v.Want], "redacted"))
	case *kind.Minimum:
		return newInteger(v.Want, 0)
	case *kind.ExclusiveMinimum:
		return newInteger(v.Want, 1)
	case *kind.MinLength:
		return newString(value.getString() + strings.Repeat("*", max(min(v.Want, maxPlaceholderLength)-v.Got, 0)))
	case *kind.MaxLength:
		return newString(strings.Repeat("*", min(v.Want, len(redact.Marker))))
	case *kind.Pattern:
		return buildPatternPlaceholder(v.Want)
	case *kind.Enum:
		return parseNode(jsonapi.MustMarshal(v.Want)).findDescendant([]string{"0"})
	case *kind.Const:
		return parseNode(jsonapi.MustMarshal(v.Want))
	case *kind.Required:
		for _, name := range v.Missing {
			value.set(name, newString(redact.Marker))
		}
		return value
	case *kind.MinItems:
		if v.Want == 1 { // more would multiply in each round
			return newArray(newString(redact.Marker))
		}
	}
	return nil
}

// newInteger returns the smallest integer that is at least bound, plus increment.
func newInteger(bound *big.Rat, increment int64) *node {
	ceiling := new(big.Int).Neg(new(big.Int).Div(new(big.Int).Neg(bound.Num()), bound.Denom()))
	return parseNode(jsontext.Value(ceiling.Add(ceiling, big.NewInt(increment)).String()))
}

// buildPatternPlaceholder returns a short string that matches pattern, such as 000-00-0000, or nil.
func buildPatternPlaceholder(pattern string) *node {
	parsed, err := syntax.Parse(pattern, syntax.Perl)
	if err != nil {
		return nil
	}
	return newString(string(appendShortestMatch(nil, parsed.Simplify())))
}

func appendShortestMatch(text []rune, expression *syntax.Regexp) []rune {
	switch expression.Op {
	case syntax.OpLiteral:
		return append(text, expression.Rune...)
	case syntax.OpAnyChar, syntax.OpAnyCharNotNL:
		return append(text, '*')
	case syntax.OpCharClass:
		for bounds := range slices.Chunk(expression.Rune, 2) {
			if bounds[1] >= '0' {
				return append(text, max(bounds[0], '0'))
			}
		}
		return append(text, expression.Rune[:min(len(expression.Rune), 1)]...)
	case syntax.OpCapture, syntax.OpPlus, syntax.OpAlternate:
		return appendShortestMatch(text, expression.Sub[0])
	case syntax.OpConcat:
		for _, part := range expression.Sub {
			if len(text) < maxPlaceholderLength {
				text = appendShortestMatch(text, part)
			}
		}
	}
	return text
}
