package manifest

import (
	"encoding/json/jsontext"
	"strings"

	"github.com/aymanbagabas/go-udiff"

	"toolgate/internal/platform/jsonapi"
)

// The values of Change.Action.
const (
	ActionCreate   = "create"
	ActionUpdate   = "update"
	ActionDelete   = "delete"
	ActionDiscover = "discover" // list a connection's tools for the first time
	ActionReorder  = "reorder"  // reorder policies of equal priority
)

const contextLines = 2

// Change describes the change to one object. Before and After are in the file's format.
type Change struct {
	Action string         `json:"action"`
	Kind   string         `json:"kind"`
	Name   string         `json:"name"`
	Before jsontext.Value `json:"before,omitzero"`
	After  jsontext.Value `json:"after,omitzero"`
	Diff   []string       `json:"diff"` // YAML lines, each with the prefix "+ ", "- " or "  "
}

// diffObjects compares the stored objects before and after reconciliation, so it reports only effective changes.
func diffObjects(before, after []renderedObject) (changes []Change) {
	beforeByKey, isRetained := map[objectKey]renderedObject{}, map[objectKey]bool{}
	for _, previous := range before {
		beforeByKey[previous.objectKey] = previous
	}
	for _, current := range after {
		key := current.objectKey
		previous, existed := beforeByKey[key]
		isRetained[key] = !current.isArchived || previous.isArchived
		switch {
		case !existed && !current.isImplicit:
			changes = append(changes, newChange(ActionCreate, key, nil, current.fields))
		case existed && isRetained[key] && !isEqual(previous.fields, current.fields):
			changes = append(changes, newChange(ActionUpdate, key, previous.fields, current.fields))
		}
	}
	for _, previous := range before {
		if !isRetained[previous.objectKey] {
			changes = append(changes, newChange(ActionDelete, previous.objectKey, previous.fields, nil))
		}
	}
	return changes
}

func newChange(action string, key objectKey, before, after *node) Change {
	change := Change{Action: action, Kind: key.kind, Name: key.name}
	var beforeLines, afterLines []string
	if before != nil {
		change.Before, beforeLines = jsonapi.MustMarshal(before), formatFieldLines(before)
	}
	if after != nil {
		change.After, afterLines = jsonapi.MustMarshal(after), formatFieldLines(after)
	}
	change.Diff = diffLines(beforeLines, afterLines)
	return change
}

// formatFieldLines returns the YAML lines of n without its first field, which is the object's name.
func formatFieldLines(n *node) []string {
	if len(n.children) == 1 {
		return nil
	}
	return strings.Split(strings.TrimSuffix(formatYAML(newObject(n.children[1:]...)), "\n"), "\n")
}

var diffPrefixes = map[udiff.OpKind]string{udiff.Delete: "- ", udiff.Insert: "+ ", udiff.Equal: "  "}

// diffLines returns the hunks of a unified diff, separated by "  ...".
func diffLines(before, after []string) (diff []string) {
	joinLines := func(lines []string) string { return strings.Join(append(lines[:len(lines):len(lines)], ""), "\n") }
	beforeText := joinLines(before)
	unified, _ := udiff.ToUnifiedDiff("", "", beforeText, udiff.Lines(beforeText, joinLines(after)), contextLines) // udiff.Lines returns valid edits
	for i, hunk := range unified.Hunks {
		if i > 0 {
			diff = append(diff, "  ...")
		}
		for _, line := range hunk.Lines {
			diff = append(diff, diffPrefixes[line.Kind]+strings.TrimSuffix(line.Content, "\n"))
		}
	}
	return diff
}

// CountChanges returns the number of changes for each action.
func (r Result) CountChanges() map[string]int {
	counts := map[string]int{}
	for _, change := range r.Changes {
		counts[change.Action]++
	}
	return counts
}
