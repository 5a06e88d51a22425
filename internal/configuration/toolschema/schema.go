// Package toolschema validates and repairs a call's arguments, and repairs and compares tool definitions. All are untrusted,
// so none can cause file access, network access or unbounded computation.
package toolschema

import (
	"cmp"
	"crypto/sha256"
	"encoding/json/jsontext"
	"errors"
	"slices"
	"strings"
	"sync"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/santhosh-tekuri/jsonschema/v6"
	"github.com/santhosh-tekuri/jsonschema/v6/kind"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

const (
	schemaURL        = "toolgate:///inputSchema"
	maxCachedSchemas = 4096

	// A validation may visit baseSteps subschemas plus stepsPerByte per argument byte. Nested alternatives can otherwise take exponential time.
	baseSteps    = 100_000
	stepsPerByte = 8
)

var cache, _ = lru.New[[sha256.Size]byte, *Schema](maxCachedSchemas) // fails only for a size below 1

// Schema is a compiled inputSchema. It is safe for concurrent use.
type Schema struct {
	compiled   *jsonschema.Schema // nil if it could not be compiled
	projection *projection

	mu    sync.Mutex // serializes validations, which share steps
	steps stepBudget
}

// GetCompiled returns the cached compilation of schema. A schema that does not compile accepts any object.
func GetCompiled(schema jsontext.Value) *Schema {
	key := sha256.Sum256(schema)
	compiled, ok := cache.Get(key)
	if !ok {
		compiled, _ = compileSchema(schema) // the catalog reports the error, from CheckCompiles
		cache.Add(key, compiled)
	}
	return compiled
}

// CheckCompiles returns the compilation error of schema, or nil.
func CheckCompiles(schema jsontext.Value) error {
	_, err := compileSchema(schema)
	return err
}

func compileSchema(schema jsontext.Value) (*Schema, error) {
	if schema.Kind() != '{' {
		return &Schema{}, errors.New("inputSchema is not an object")
	}
	return compileWith(jsonschema.NewCompiler(), alignWithClients(schema))
}

func compileWith(compiler *jsonschema.Compiler, schema jsontext.Value) (*Schema, error) {
	s := &Schema{}
	document, err := decodeJSON(schema, nil)
	if err != nil {
		return s, err
	}
	compiler.DefaultDraft(jsonschema.Draft2020)
	compiler.UseLoader(nil)
	compiler.AssertVocabs()
	compiler.RegisterVocabulary(&jsonschema.Vocabulary{
		URL:     "toolgate:///budget",
		Compile: func(*jsonschema.CompilerContext, map[string]any) (jsonschema.SchemaExt, error) { return &s.steps, nil },
	})
	if err := compiler.AddResource(schemaURL, document); err != nil {
		return s, err
	}
	s.projection = newProjection(document)
	s.compiled, err = compiler.Compile(schemaURL)
	return s, err
}

// alignWithClients returns schema with the meaning that clients give it: the root is an object, and OpenAPI's nullable allows null.
func alignWithClients(schema jsontext.Value) jsontext.Value {
	root := parseNode(schema)
	if root == nil {
		return schema
	}
	if listTypes(root) != nil && !declaresType(root, "object") {
		root.set("type", newString("object"))
	}
	walkSchemas(root, expandNullable)
	return root.encode()
}

func expandNullable(schema *node) {
	if types := listTypes(schema); types != nil && schema.get("nullable").getKind() == 't' && !declaresType(schema, "null") {
		schema.set("type", newArray(append(types, newString("null"))...))
	}
}

// Validate checks arguments against the schema. An error names the invalid fields and never contains their values.
func (s *Schema) Validate(arguments jsontext.Value) error {
	if arguments.Kind() != '{' {
		return newArgumentsError(newIssue(nil, "type", "must be an object"))
	}
	if s.compiled == nil {
		return nil
	}
	err := s.runValidator(arguments)
	if failure, ok := errors.AsType[*jsonschema.ValidationError](err); ok {
		return newArgumentsError(appendIssues(nil, failure)...)
	}
	return err
}

// runValidator returns a *jsonschema.ValidationError, or an *apierror.Error if arguments exceed a limit.
func (s *Schema) runValidator(arguments jsontext.Value) (err error) {
	value, err := decodeJSON(arguments, s.projection)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.steps = stepBudget(baseSteps + stepsPerByte*len(arguments))
	defer func() {
		if s.steps < 0 {
			_ = recover()
			err = newArgumentsError(newIssue(nil, "too_complex", "take too long to check against the tool's schema"))
		}
	}()
	return s.compiled.Validate(value)
}

// stepBudget is a schema extension that counts visited subschemas. It panics at the limit, since the validator cannot be canceled.
type stepBudget int

// Validate implements jsonschema.SchemaExt.
func (b *stepBudget) Validate(*jsonschema.ValidatorContext, any) {
	if *b--; *b < 0 {
		panic("step budget exhausted")
	}
}

const maxIssues = 10

func newArgumentsError(issues ...apierror.Issue) error {
	slices.SortStableFunc(issues, func(a, b apierror.Issue) int { return slices.Compare(a.Path, b.Path) })
	return &apierror.Error{Kind: apierror.KindInvalid, Code: "invalid_parameters", Message: "Invalid arguments", Issues: issues}
}

func newIssue(path []string, code, problem string) apierror.Issue {
	redactedPath := redactPath(path)
	return apierror.Issue{Code: code, Path: redactedPath, Message: cmp.Or(strings.Join(redactedPath, "."), "the arguments") + " " + problem}
}

// appendIssues builds messages from the schema only, since the validator's own messages contain argument values.
func appendIssues(issues []apierror.Issue, failure *jsonschema.ValidationError) []apierror.Issue {
	add := func(code, problem string, field ...string) {
		if len(issues) < maxIssues {
			issues = append(issues, newIssue(slices.Concat(failure.InstanceLocation, field), code, redact.RedactText(problem)))
		}
	}
	switch errorKind := failure.ErrorKind.(type) {
	case *kind.Schema, *kind.Group, *kind.Reference, *kind.AllOf:
		for _, cause := range failure.Causes {
			issues = appendIssues(issues, cause)
		}
	case *kind.Required:
		for _, name := range errorKind.Missing {
			add("required", "is required", name)
		}
	case *kind.AdditionalProperties:
		for _, name := range errorKind.Properties {
			add("unknown_field", "is not a known field", name)
		}
	case *kind.Type:
		add("type", "must be of type "+strings.Join(errorKind.Want, " or "))
	case *kind.Enum:
		add("enum", "must be one of "+string(jsonapi.MustMarshal(errorKind.Want)))
	default:
		if keywords := errorKind.KeywordPath(); len(keywords) > 0 {
			add(keywords[0], "must meet the schema's "+keywords[0])
		} else {
			add("not_allowed", "is not allowed by the schema")
		}
	}
	return issues
}
