package policy

import (
	"iter"
	"maps"
	"slices"
	"sync"

	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// Inventory indexes a company's tools, so that computing a profile's Coverage is linear in the tools
// that its entries select. It is safe for concurrent use.
type Inventory struct {
	tools         []*Tool
	toolCount     int    // excludes the entries that are not tools, as toolCounts does
	pendingReview bitSet // this and byValue contain indexes into tools
	byValue       [attributeCount]func() map[string][]int
	toolCounts    map[ids.UUID]int      // by connection ID
	applications  map[ids.UUID]ids.UUID // by connection ID
}

// NewInventory indexes the tools that are not Removed.
func NewInventory(tools []*Tool) *Inventory {
	tools = slices.DeleteFunc(slices.Clone(tools), func(t *Tool) bool { return t.Removed })
	v := &Inventory{tools: tools, pendingReview: newBitSet(len(tools)), toolCounts: map[ids.UUID]int{}, applications: map[ids.UUID]ids.UUID{}}
	for toolIndex, t := range tools {
		if !t.IsNonTool {
			v.toolCount++
			v.toolCounts[t.ConnectionID]++
		}
		v.applications[t.ConnectionID] = t.ApplicationID
		if !t.PendingReviewSince.IsZero() {
			v.pendingReview.add(toolIndex)
		}
	}
	for a := range attributeCount {
		v.byValue[a] = sync.OnceValue(func() map[string][]int { return v.buildIndex(a) })
	}
	return v
}

func (v *Inventory) buildIndex(a attribute) map[string][]int {
	index := map[string][]int{}
	var attributes callAttributes
	for toolIndex, t := range v.tools {
		attributes.setTool(t)
		for _, value := range attributes.getValues(a) {
			index[value] = append(index[value], toolIndex)
		}
	}
	return index
}

// HasToolName reports whether name is one of the three names of a tool, or is MintToolName.
func (v *Inventory) HasToolName(name string) bool {
	return v.byValue[toolName]()[name] != nil || isMintToolName(name)
}

// ListToolNames yields the three names of each tool.
func (v *Inventory) ListToolNames() iter.Seq[string] { return maps.Keys(v.byValue[toolName]()) }

// listNonDefaultTools yields the index of each tool that is pending review or that an entry of p selects. All others get the default action.
func (v *Inventory) listNonDefaultTools(p *profile) iter.Seq[int] {
	set := slices.Clone(v.pendingReview)
	for a, entries := range p.entries {
		for value := range entries {
			for _, toolIndex := range v.byValue[a]()[value] {
				set.add(toolIndex)
			}
		}
	}
	return set.intersect(set)
}

// Coverage counts the tools that a profile allows, regardless of its bindings.
type Coverage struct {
	Total        int
	Allowed      int     // tools allowed for at least some calls, if the profile is active
	Applications int     // applications with an allowed tool
	Pending      []*Tool // new entries of any kind that are pending this profile's review
}

// ComputeCoverage evaluates the profile's entries against inventory. A new tool is pending if an entry or the default
// action would allow it, or if the profile allows another tool of its connection.
func (p Profile) ComputeCoverage(inventory *Inventory) Coverage {
	compiled, coverage := p.compileWithoutConditions(), Coverage{Total: inventory.toolCount}
	allowed := map[ids.UUID]int{} // tool count by connection ID
	if p.DefaultAllow {
		allowed = maps.Clone(inventory.toolCounts)
	}
	var unmatched []*Tool
	var attributes callAttributes
	for toolIndex := range inventory.listNonDefaultTools(compiled) {
		t := inventory.tools[toolIndex]
		attributes.setTool(t)
		effect, isPending := compiled.matchEntries(&attributes).effect, compiled.requiresReview(t) || t.isUnreviewed()
		switch isAllowed := effect.allows() && !isPending; {
		case t.IsNonTool:
		case isAllowed && !p.DefaultAllow:
			allowed[t.ConnectionID]++
		case !isAllowed && p.DefaultAllow:
			allowed[t.ConnectionID]--
		}
		switch {
		case !isPending || !p.Active || effect == excluded:
		case effect.allows():
			coverage.Pending = append(coverage.Pending, t)
		default:
			unmatched = append(unmatched, t)
		}
	}
	coverage.Pending = append(coverage.Pending, slices.DeleteFunc(unmatched, func(t *Tool) bool { return allowed[t.ConnectionID] == 0 })...)

	applications := map[ids.UUID]bool{}
	for connectionID, count := range allowed {
		if coverage.Allowed += count; count > 0 {
			applications[inventory.applications[connectionID]] = true
		}
	}
	coverage.Applications = len(applications)
	return coverage
}

// NewToolFilter returns a function that reports whether the profile, if active, allows some call to a tool.
func (p Profile) NewToolFilter() func(*Tool) bool {
	compiled := p.compileWithoutConditions()
	return func(t *Tool) bool {
		var attributes callAttributes
		attributes.setTool(t)
		return !compiled.requiresReview(t) && compiled.matchEntries(&attributes).effect.allows()
	}
}

// compileWithoutConditions compiles the profile as if conditions always matched for include entries and never for exclude entries.
func (p Profile) compileWithoutConditions() *profile {
	p.Entries = slices.DeleteFunc(slices.Clone(p.Entries), func(e Entry) bool { return e.Exclude && !jsonapi.IsNull(e.Conditions) })
	for i := range p.Entries {
		p.Entries[i].Conditions = nil
	}
	return compileProfile(p, newFieldTree())
}
