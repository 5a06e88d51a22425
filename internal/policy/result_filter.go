package policy

import (
	"encoding/json/jsontext"
	"fmt"
	"slices"
	"strings"
	"time"

	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

// TypeResultFilter is the type of a policy that masks or withholds results. It never decides a call.
const TypeResultFilter = "result_filter"

// ResultFilter is a result_filter policy that applies to a call.
type ResultFilter struct {
	*redact.Filter
	PolicyID ids.UUID
	Shadow   bool      // its matches are only counted
	SavedAt  time.Time // the policy's UpdatedAt, which identifies its version
}

func parseResultFilter(raw jsontext.Value) (*redact.Filter, error) {
	var config redact.FilterConfig
	lists := map[string]*[]string{"paths": &config.Paths, "patterns": &config.Patterns, "detectors": &config.Detectors}
	err := forEachKey("config", raw, func(path, key string, value jsontext.Value) (err error) {
		switch {
		case key == "action":
			config.Action, err = readValue[string](path, value, "mask or block")
		case lists[key] == nil:
			err = newUnknownKeyError(path)
		case !jsonapi.IsNull(value):
			*lists[key], err = readValue[[]string](path, value, "a list of strings")
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return redact.CompileFilter(config)
}

// ListResultFilters returns the filters that apply to call, whether or not it would be allowed. call.Tool must not be nil.
// If call.Arguments is nil, conditions on the arguments count as met.
func (e *Engine) ListResultFilters(call Call, now time.Time) []ResultFilter {
	if e.index.resultFilters.countBits() == 0 {
		return nil
	}
	s := e.newEvalContext(&call.Caller, now)
	s.selectTool(call.Tool)
	if call.Arguments == nil {
		return s.listResultFilters(nil)
	}
	return s.listResultFilters(s.newCallArguments(&call))
}

// listResultFilters returns every matching filter, at any priority. A filter whose condition is indeterminate applies. args may be nil.
func (s *evalContext) listResultFilters(args argumentSource) (filters []ResultFilter) {
	for index := range s.toolRules.intersect(s.engine.index.resultFilters) {
		r := s.engine.rules[index]
		if args != nil {
			if match, _ := r.matchArguments(args); match == mismatched {
				continue
			}
		}
		filters = append(filters, ResultFilter{Filter: r.resultFilter, PolicyID: r.ID, Shadow: r.Shadow, SavedAt: r.UpdatedAt})
	}
	return filters
}

func (d *Decision) setResultFilters(filters []ResultFilter) {
	d.ResultFilters = filters
	for _, f := range filters {
		if !f.Shadow {
			d.ResultFilterIDs = append(d.ResultFilterIDs, f.PolicyID)
		}
	}
}

// describeResultFilter returns the trace's reason for a filter that matches a call with the given effect.
func (r *rule) describeResultFilter(effect Effect) string {
	config := r.resultFilter.Config
	targets := slices.Clone(config.Detectors)
	for _, path := range config.Paths {
		targets = append(targets, "the path "+path)
	}
	if count := len(config.Patterns); count > 0 {
		targets = append(targets, fmt.Sprintf("config.patterns (%d)", count))
	}
	action := "masks these in the result"
	if config.Action == redact.ActionBlock {
		action = "withholds a result that contains any of these"
	}
	switch {
	case effect == Deny:
		return "It matches, but a denied call has no result to filter."
	case r.Shadow:
		return fmt.Sprintf("It is in shadow mode, so it only counts matches. When enforced, it %s: %s.", action, strings.Join(targets, ", "))
	}
	return fmt.Sprintf("It does not decide the call. It %s: %s.", action, strings.Join(targets, ", "))
}
