package toolschema

import (
	"encoding/json/jsontext"
	"errors"
	"path"
	"slices"
	"strings"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"github.com/santhosh-tekuri/jsonschema/v6/kind"

	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

const (
	// maxRepairPasses bounds the validations of one repair. A pass decodes one level of stringified JSON.
	maxRepairPasses = 5
	// maxStringifiedDepth bounds the nesting of stringified JSON, which the depth limit of a request does not see.
	maxStringifiedDepth = 32
	maxReportedRepairs  = 20
)

// The values of RepairedArgument.Action.
const (
	actionParsed  = "parsed"
	actionOmitted = "omitted"
)

// ArgumentRepair reports how the arguments of a request were changed to match the tool's schema. It contains no argument values.
type ArgumentRepair struct {
	Notice  string             `json:"notice"` // for the model
	Changes []RepairedArgument `json:"changes"`
}

// RepairedArgument is a string that was parsed as JSON, or a null that was omitted.
type RepairedArgument struct {
	Path   []string `json:"path"`
	Action string   `json:"action" validate:"oneof=parsed omitted"`
}

// MergeRepairs returns one report for two consecutive repairs. Either may be nil.
func MergeRepairs(first, second *ArgumentRepair) *ArgumentRepair {
	switch {
	case first == nil:
		return second
	case second == nil:
		return first
	}
	return newArgumentRepair(slices.Concat(first.Changes, second.Changes))
}

func newArgumentRepair(changes []RepairedArgument) *ArgumentRepair {
	repair := &ArgumentRepair{Changes: changes[:min(len(changes), maxReportedRepairs)]}
	var phrases []string
	for _, change := range repair.Changes {
		phrase := " was a string and was parsed as JSON"
		if change.Action == actionOmitted {
			phrase = " was null and was omitted"
		}
		phrases = append(phrases, string(jsonapi.MustMarshal(strings.Join(change.Path, ".")))+phrase)
	}
	if len(changes) > maxReportedRepairs {
		phrases = append(phrases, "further arguments were repaired in the same way")
	}
	repair.Notice = "Toolgate repaired the arguments to match the tool's schema: " + strings.Join(phrases, "; ") + "."
	return repair
}

// Repair parses each string that the schema requires to be another JSON type, and omits each null property that it does not allow.
// It changes only values that fail validation, and none for which alternatives of the schema imply different changes.
// If it changes nothing, it returns arguments and nil. The result may still be invalid.
func (s *Schema) Repair(arguments jsontext.Value) (jsontext.Value, *ArgumentRepair) {
	r := repairer{root: parseNode(arguments), parsed: map[*node]*node{}}
	if s.compiled == nil || r.root.getKind() != '{' {
		return arguments, nil
	}
	var changes []RepairedArgument
	for range maxRepairPasses {
		failure, isInvalid := errors.AsType[*jsonschema.ValidationError](s.runValidator(arguments))
		if !isInvalid {
			break
		}
		paths, _ := r.findRepairs(failure)
		if len(paths) == 0 {
			break
		}
		for _, repairPath := range sortPaths(paths) {
			action := r.applyRepair(repairPath)
			if len(changes) <= maxReportedRepairs {
				changes = append(changes, RepairedArgument{Path: redactPath(repairPath), Action: action})
			}
		}
		arguments = r.root.encode()
	}
	if changes == nil {
		return arguments, nil
	}
	return arguments, newArgumentRepair(changes)
}

type repairer struct {
	root   *node
	parsed map[*node]*node // the result of parseString for each string
}

// findRepairs returns the paths of the values to repair. isComplete is false if failure also has a cause that no repair removes.
func (r repairer) findRepairs(failure *jsonschema.ValidationError) (paths [][]string, isComplete bool) {
	value := findNode(r.root, failure.InstanceLocation)
	if value.getKind() == 'n' { // the outermost failure of a declared property has that property's schema
		parent := findNode(r.root, failure.InstanceLocation[:len(failure.InstanceLocation)-1])
		if parent.kind != '{' || path.Base(path.Dir(failure.SchemaURL)) != "properties" {
			return nil, false
		}
		return [][]string{failure.InstanceLocation}, true
	}
	switch failure.ErrorKind.(type) {
	case *kind.Schema, *kind.Group, *kind.Reference, *kind.AllOf:
		isComplete = true
		for _, cause := range failure.Causes {
			causePaths, isCauseComplete := r.findRepairs(cause)
			paths, isComplete = append(paths, causePaths...), isComplete && isCauseComplete
		}
		return paths, isComplete
	case *kind.AnyOf, *kind.OneOf:
		return r.findCommonRepairs(failure.Causes)
	}
	if parsed := r.parseString(value); parsed != nil && isExpectedValue(failure.ErrorKind, parsed) {
		return [][]string{failure.InstanceLocation}, true
	}
	return nil, false
}

// findCommonRepairs returns the repairs for the branches of anyOf or oneOf, provided that all repairable branches need the same ones.
func (r repairer) findCommonRepairs(branches []*jsonschema.ValidationError) (common [][]string, isComplete bool) {
	for _, branch := range branches {
		paths, isBranchComplete := r.findRepairs(branch)
		if !isBranchComplete {
			continue
		}
		if paths = sortPaths(paths); isComplete && !slices.EqualFunc(common, paths, slices.Equal) {
			return nil, false
		}
		common, isComplete = paths, true
	}
	return common, isComplete
}

// parseString returns the JSON value that value contains as text, or nil if it is not such a string.
func (r repairer) parseString(value *node) *node {
	parsed, isCached := r.parsed[value]
	if !isCached {
		if text := []byte(value.getString()); jsonapi.CheckDepth(text, maxStringifiedDepth) == nil {
			parsed = parseNode(text)
		}
		r.parsed[value] = parsed
	}
	return parsed
}

// isExpectedValue reports whether parsed has the type or the value that the failed keyword requires.
func isExpectedValue(failed jsonschema.ErrorKind, parsed *node) bool {
	if isString(parsed) {
		return false
	}
	var expectedValues []any
	switch failed := failed.(type) {
	case *kind.Type:
		return slices.Contains(failed.Want, typeNames[parsed.kind]) || parsed.kind == '0' && slices.Contains(failed.Want, "integer")
	case *kind.Enum:
		expectedValues = failed.Want
	case *kind.Const:
		expectedValues = []any{failed.Want}
	}
	text := parsed.encodeCanonical()
	return slices.ContainsFunc(expectedValues, func(expected any) bool { return string(jsonapi.MustMarshal(expected)) == text })
}

func (r repairer) applyRepair(repairPath []string) (action string) {
	value, last := findNode(r.root, repairPath), len(repairPath)-1
	if value.kind == 'n' {
		findNode(r.root, repairPath[:last]).remove(repairPath[last])
		return actionOmitted
	}
	*value = *r.parsed[value]
	delete(r.parsed, value)
	return actionParsed
}

func sortPaths(paths [][]string) [][]string {
	slices.SortFunc(paths, slices.Compare)
	return slices.CompactFunc(paths, slices.Equal)
}

func redactPath(segments []string) []string {
	redacted := make([]string, len(segments))
	for i, name := range segments {
		redacted[i] = redact.RedactText(name)
	}
	return redacted
}
