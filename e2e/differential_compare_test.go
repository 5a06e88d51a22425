package e2e

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

// difference is a field whose value through a gateway is not its value on a direct connection.
type difference struct {
	kind            string // added, removed, changed, reordered, or prefixed if the gateway's string ends with the direct one
	path            string // the step's name, and then the keys of the field, separated by dots
	direct, gateway string
}

// volatileValuePattern matches the times, UUIDs and generated file names that differ between any two sessions.
var volatileValuePattern = regexp.MustCompile(`\d+[:.]\d\d[:.]\d\d(.[AP]M)?|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[A-Z2-7]{26}\.gz`)

// listDifferences compares the JSON values at path recursively.
func listDifferences(path string, direct, gateway gjson.Result) (differences []difference) {
	directText, gatewayText := normalizeValue(path, direct), normalizeValue(path, gateway)
	newDifference := func(kind string) []difference { return []difference{{kind, path, directText, gatewayText}} }
	switch {
	case !direct.Exists():
		return newDifference("added")
	case !gateway.Exists():
		return newDifference("removed")
	case direct.IsObject() && gateway.IsObject(), direct.IsArray() && gateway.IsArray():
		return listChildDifferences(path, direct, gateway)
	case direct.Type == gateway.Type && directText == gatewayText:
		return nil
	case direct.Type == gjson.String && directText != "" && strings.HasSuffix(gatewayText, directText):
		return newDifference("prefixed")
	}
	return newDifference("changed")
}

func listChildDifferences(path string, direct, gateway gjson.Result) (differences []difference) {
	directKeys, directChildren := indexChildren(path, direct)
	gatewayKeys, gatewayChildren := indexChildren(path, gateway)
	allChildren := maps.Clone(directChildren)
	maps.Copy(allChildren, gatewayChildren)
	for _, key := range slices.Sorted(maps.Keys(allChildren)) {
		differences = append(differences, listDifferences(path+"."+key, directChildren[key], gatewayChildren[key])...)
	}
	directKeys = slices.DeleteFunc(directKeys, func(key string) bool { return !gatewayChildren[key].Exists() })
	gatewayKeys = slices.DeleteFunc(gatewayKeys, func(key string) bool { return !directChildren[key].Exists() })
	if direct.IsArray() && !slices.Equal(directKeys, gatewayKeys) {
		differences = append(differences, difference{"reordered", path, fmt.Sprint(directKeys), fmt.Sprint(gatewayKeys)})
	}
	return differences
}

// indexChildren returns the members of an object by name, and the elements of an array by index.
// The key of a listed tool or prompt is its name without the prefix, so that a missing one is a single difference.
func indexChildren(path string, parent gjson.Result) (keys []string, children map[string]gjson.Result) {
	children = map[string]gjson.Result{}
	for key, child := range parent.ForEach {
		name := key.String()
		if parent.IsArray() && (strings.HasSuffix(path, ".tools") || strings.HasSuffix(path, ".prompts")) {
			name = strings.TrimPrefix(child.Get("name").Str, everythingPrefix)
		}
		keys, children[name] = append(keys, name), child
	}
	return keys, children
}

func normalizeValue(path string, value gjson.Result) string {
	text := value.String()
	if decoded, err := base64.StdEncoding.DecodeString(text); err == nil && strings.HasSuffix(path, ".blob") {
		text = string(decoded) // a blob can contain a time
	}
	return volatileValuePattern.ReplaceAllString(text, "<volatile>")
}

// documentedDifference is one pattern of the table of differences in docs/gateways.md.
type documentedDifference struct {
	condition, text string
	pattern         *regexp.Regexp // matches a difference's kind, a space, and its path
	isMatched       bool
}

type differenceTable []*documentedDifference

// readDifferenceTable parses the first and the last column of the table. In a pattern, * matches any text and {a,b} either alternative.
func readDifferenceTable(t *testing.T) (table differenceTable) {
	toRegexp := strings.NewReplacer(`\*`, ".*", `\{`, "(", ",", "|", `\}`, ")")
	for _, cells := range readDocsTable(t, "gateways.md", "Differences from a direct connection", "Applies to") {
		patterns := listCodeSpans(cells[len(cells)-1])
		require.NotEmpty(t, patterns, "a row has no pattern: %s", cells)
		for _, text := range patterns {
			table = append(table, &documentedDifference{condition: cells[0], text: text, pattern: regexp.MustCompile("^" + toRegexp.Replace(regexp.QuoteMeta(text)) + "$")})
		}
	}
	return table
}

// markMatches reports whether a row whose first column is one of conditions covers d.
func (table differenceTable) markMatches(d difference, conditions []string) (isCovered bool) {
	for _, documented := range table {
		if slices.Contains(conditions, documented.condition) && documented.pattern.MatchString(d.kind+" "+d.path) {
			documented.isMatched, isCovered = true, true
		}
	}
	return isCovered
}

func (d difference) String() string {
	return fmt.Sprintf("%s %s\n\tdirect:  %.300q\n\tgateway: %.300q", d.kind, d.path, cmp.Or(d.direct, "-"), cmp.Or(d.gateway, "-"))
}
