package redact

import (
	"encoding/json/jsontext"
	"fmt"
	"maps"
	"slices"
	"strings"

	"toolgate/internal/platform/apierror"
)

// Marker replaces each masked value.
const Marker = redactionMarker

// Values of FilterConfig.Action.
const (
	ActionMask  = "mask"
	ActionBlock = "block"
)

// The kinds of match that a Filter counts. The last three are also the values of FilterConfig.Detectors.
const (
	KindPath       = "path"
	KindPattern    = "pattern"
	KindSecret     = "secret"
	KindCardNumber = "card_number"
	KindEmail      = "email"
)

const (
	maxFilterPaths    = 64
	maxFilterPatterns = 16
	// MaxFilterMatches bounds the memory of one scan. FilterResult.IsIncomplete reports a scan that exceeds it.
	MaxFilterMatches = 200_000
)

var detectors = map[string]findFunc{KindSecret: findCredentials, KindCardNumber: findCardNumbers, KindEmail: findEmailAddresses}

// FilterConfig is the config of a result_filter policy. Running tasks store it, so its JSON keys must not change.
type FilterConfig struct {
	Action    string   `json:"action,omitzero"` // ActionMask if empty
	Paths     []string `json:"paths,omitempty"`
	Patterns  []string `json:"patterns,omitempty"`
	Detectors []string `json:"detectors,omitempty"`
}

// Filter is a compiled FilterConfig. It is immutable and safe for concurrent use.
type Filter struct {
	Config   FilterConfig
	paths    []filterPath
	matchers []textMatcher
}

type textMatcher struct {
	kind string
	find findFunc
}

// CompileFilter returns an *apierror.Error that names the invalid field of config.
func CompileFilter(config FilterConfig) (*Filter, error) {
	switch {
	case config.Action != "" && config.Action != ActionMask && config.Action != ActionBlock:
		return nil, apierror.InvalidField("config.action", "must be mask or block")
	case len(config.Paths)+len(config.Patterns)+len(config.Detectors) == 0:
		return nil, apierror.InvalidField("config", "must have at least one of paths, patterns and detectors")
	case len(config.Paths) > maxFilterPaths:
		return nil, apierror.InvalidField("config.paths", fmt.Sprintf("must have at most %d paths", maxFilterPaths))
	case len(config.Patterns) > maxFilterPatterns:
		return nil, apierror.InvalidField("config.patterns", fmt.Sprintf("must have at most %d patterns", maxFilterPatterns))
	}
	f := &Filter{Config: config}
	for i, source := range config.Paths {
		path, err := parseFilterPath(source)
		if err != nil {
			return nil, apierror.InvalidField(fmt.Sprintf("config.paths.%d", i), err.Error())
		}
		f.paths = append(f.paths, path)
	}
	for i, source := range config.Patterns {
		pattern, err := compileFilterPattern(source)
		if err != nil {
			return nil, apierror.InvalidField(fmt.Sprintf("config.patterns.%d", i), err.Error())
		}
		f.matchers = append(f.matchers, textMatcher{KindPattern, pattern.findMatches})
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(config.Detectors))) {
		if detectors[name] == nil {
			return nil, apierror.InvalidField("config.detectors", "must list only "+strings.Join(slices.Sorted(maps.Keys(detectors)), ", "))
		}
		f.matchers = append(f.matchers, textMatcher{name, detectors[name]})
	}
	return f, nil
}

// Layout describes the protocol's part of a JSON value, which must remain valid after filtering. An array has the layout of its items.
// A nil Layout is a payload: a document of the upstream's own, in which any name or value can be masked.
type Layout struct {
	// Members are the members that the protocol defines. No path or pattern masks their names, and no path masks their whole values.
	Members      map[string]*Layout
	IsIdentifier bool // only detectors apply, and only to a string
	IsBase64     bool // a string is decoded, and is filtered if it is text
	IsSchema     bool // member names describe data, so paths and secret names do not apply at any depth
}

// FilterResult is the result of applying filters to one value.
type FilterResult struct {
	Output []byte // the input itself, if nothing matched
	// Counts has the number of matches by kind, for each filter by index. It is nil if nothing matched.
	Counts []map[string]int
	// IsIncomplete means that the input is not valid JSON, or exceeds MaxFilterMatches or maxTextDepth. Output is then nil.
	IsIncomplete bool
}

// FilterJSON masks what any of filters matches in v, regardless of their actions, and preserves all other bytes.
// Its time is linear in len(v).
func FilterJSON(filters []*Filter, v jsontext.Value, layout *Layout) FilterResult {
	s := newFilterScan(filters)
	document := s.scanDocument(v, valueState{layout: layout})
	if document.err != nil || s.isOverLimit() {
		return FilterResult{IsIncomplete: true}
	}
	output := jsontext.Value(applyEdits(v, document.edits))
	if len(document.edits) > 0 && !output.IsValid() { // a masked name may equal one that already contained the marker
		output = deduplicateNames(output)
	}
	return FilterResult{Output: output, Counts: s.counts}
}

// FilterText is FilterJSON for text, which may contain JSON documents.
func FilterText(filters []*Filter, text []byte) FilterResult {
	s := newFilterScan(filters)
	edits := s.scanText(text, valueState{})
	if s.isOverLimit() {
		return FilterResult{IsIncomplete: true}
	}
	return FilterResult{Output: applyEdits(text, edits), Counts: s.counts}
}
