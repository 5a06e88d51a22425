package policy

import (
	"toolgate/internal/platform/ids"
)

// Groups is the immutable set of groups that one user belongs to. A nil *Groups is empty.
type Groups struct {
	groupIDs []string // ids.UUID values, in the form that constraints compare
	names    []string
}

// Add adds a group. It must not be called after g is shared.
func (g *Groups) Add(id ids.UUID, name string) {
	g.groupIDs, g.names = append(g.groupIDs, string(id)), append(g.names, name)
}

// ListNames returns the names of the groups. The caller must not modify the result.
func (g *Groups) ListNames() []string {
	if g == nil {
		return nil
	}
	return g.names
}

func (g *Groups) listIDs() []string {
	if g == nil {
		return nil
	}
	return g.groupIDs
}
