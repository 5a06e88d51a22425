package rules

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/platform/spelling"
	"toolgate/internal/policy"
	"toolgate/internal/policy/expression"
)

// configFields contains the config keys that reference fields: a budget's amount, and a result filter's paths.
type configFields struct {
	Amount string   `json:"amount"`
	Paths  []string `json:"paths"`
}

func parseConfigFields(config jsontext.Value) (fields configFields) {
	_ = json.Unmarshal(config, &fields) // an absent or invalid config references no fields
	return fields
}

// listAmountFields returns the arguments that a budget's amount reads.
func (f configFields) listAmountFields() (fields []policy.FieldUsage) {
	if f.Amount == "" {
		return nil
	}
	if program, err := expression.CompileAmount(f.Amount); err == nil {
		for _, path := range program.ListArgumentPaths() {
			fields = append(fields, policy.FieldUsage{Path: path, InExpression: true})
		}
	}
	return fields
}

// pathNamePattern matches the segments of a result filter's path that are neither an index nor a wildcard.
var pathNamePattern = regexp.MustCompile(`[^.\[\]$*]*[^.\[\]$*\d][^.\[\]$*]*`)

// checkResultPaths reports each path with a name that the output schemas lack. A filter matches a name at any depth and in any letter case.
func (c *catalogChecker) checkResultPaths(usage policy.Usage, paths []string) (warnings []policy.Warning) {
	if len(paths) == 0 {
		return nil
	}
	declaredNames := c.listResultNames(usage)
	isUndeclared := func(name string) bool {
		return name != "structuredContent" && !slices.ContainsFunc(declaredNames, func(declared string) bool { return strings.EqualFold(declared, name) })
	}
	for _, path := range paths {
		names := pathNamePattern.FindAllString(path, -1)
		index := slices.IndexFunc(names, isUndeclared)
		if declaredNames == nil || index < 0 {
			continue
		}
		nearest := spelling.FindNearest(names[index], slices.Values(declaredNames))
		if nearest != "" {
			nearest = strings.Replace(path, names[index], nearest, 1)
		}
		warnings = append(warnings, newUnknownNameWarning("unknown_result_field", fmt.Sprintf("filters the result field %q, which none of its tools declares", path), nearest))
	}
	return warnings
}

// listResultNames returns the property names in the output schemas of the tools that usage selects, or nil if a result may have others.
func (c *catalogChecker) listResultNames(usage policy.Usage) (names []string) {
	for _, t := range c.tools {
		if !usage.SelectsTool(&t.Tool) {
			continue
		}
		var definition struct {
			OutputSchema jsontext.Value `json:"outputSchema"`
		}
		err := json.Unmarshal(t.Definition, &definition)
		declared, isComplete := toolschema.NewFieldFinder(definition.OutputSchema).ListPropertyNames()
		if err != nil || !isComplete {
			return nil
		}
		names = append(names, declared...)
	}
	return names
}
