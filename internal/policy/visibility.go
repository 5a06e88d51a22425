package policy

import (
	"encoding/binary"
	"slices"
	"time"
)

// Visibility is a tool's state in a caller's tool list.
type Visibility uint8

const (
	Hidden             Visibility = iota // every call would be denied
	Allowed                              // some call would be allowed, and none would require approval
	MayRequireApproval                   // some call would require approval
)

var visibilityByEffect = [...]Visibility{Deny: Hidden, Allow: Allowed, RequireApproval: MayRequireApproval}

// maxSearchRuleVisits limits the rule evaluations in the search for one tool. If it is exceeded the tool is
// listed, which is safe because each call is still authorized.
const maxSearchRuleVisits = 8192

// NewVisibilityFunc returns a function that computes a tool's Visibility for caller. A tool is listed if some arguments would
// be allowed or would require approval. The function is not safe for concurrent use.
func (e *Engine) NewVisibilityFunc(caller Caller, now time.Time) func(*Tool) Visibility {
	s := e.newEvalContext(&caller, now)
	cache := map[string]Visibility{}
	var key []byte
	return func(t *Tool) Visibility {
		if _, isUnavailable := s.checkAvailability(t); isUnavailable {
			return Hidden
		}
		s.selectTool(t)
		key = s.appendCacheKey(key[:0])
		visibility, ok := cache[string(key)]
		if !ok {
			s.collectCandidateRules()
			visibility = s.applyBudgetVisibility(s.searchVisibility())
			cache[string(key)] = visibility
		}
		return visibility
	}
}

// DecideListing decides a request that only describes t, such as a listing of resources. It is allowed if t is not Hidden,
// so it never requires approval and consumes no rate limit.
func (e *Engine) DecideListing(t *Tool, caller Caller, now time.Time) Decision {
	if e.NewVisibilityFunc(caller, now)(t) == Hidden {
		return evalResult{reason: ReasonDefault}.toDecision()
	}
	d := evalResult{effect: Allow, reason: ReasonVisible}.toDecision()
	d.setResultFilters(e.ListResultFilters(Call{Tool: t, Caller: caller}, now))
	return d
}

// appendCacheKey appends every input of evaluate to key, so that tools with equal keys share one search.
func (s *evalContext) appendCacheKey(key []byte) []byte {
	add := func(numbers ...int) {
		for _, n := range numbers {
			key = binary.AppendUvarint(key, uint64(n))
		}
	}
	toInt := func(b bool) int { return int(toMatchResult(b)) }
	addProfileMatch := func(c profileMatch) {
		add(int(c.effect), len(c.conditional))
		for _, e := range c.conditional {
			key = append(key, c.profile.ID...)
			add(e.index)
			key = s.appendExpressionKey(key, &e.criteria)
		}
	}
	add(toInt(s.granted), toInt(s.tool.Changed), toInt(s.tool.AlwaysRequiresApproval), toInt(s.tool.isUnreviewed()))
	for i, word := range s.toolRules {
		if word != 0 {
			add(i + 1)
			key = binary.LittleEndian.AppendUint64(key, word)
		}
	}
	add(0)
	for index := range s.toolRules.intersect(s.engine.index.trustRules) {
		add(toInt(s.engine.rules[index].trust.matchesToolVersion(s.tool)))
	}
	for index := range s.toolRules.intersect(s.engine.index.readsTool) {
		key = s.appendExpressionKey(key, &s.engine.rules[index].criteria)
	}
	addProfileMatch(s.gatewayMatch)
	for _, c := range s.contextMatches {
		addProfileMatch(c)
	}
	return key
}

// searchVisibility evaluates one call from each equivalence class of arguments under the candidate rules.
func (s *evalContext) searchVisibility() Visibility {
	maxVisibility := Allowed
	canRequireApproval := func(r *rule) bool { return r.Type == TypeRequireApproval || r.trust != nil }
	if s.tool.Changed || s.tool.AlwaysRequiresApproval || s.tool.isUnreviewed() || slices.ContainsFunc(s.rules, canRequireApproval) {
		maxVisibility = MayRequireApproval
	}
	symbolic := &symbolicArguments{evalContext: s, samples: map[*field][]*value{}}
	found := Hidden
	for range maxSearchRuleVisits / (len(s.rules) + 1) {
		found = max(found, visibilityByEffect[s.evaluate(symbolic, time.Time{}).effect])
		if found == maxVisibility || !symbolic.advance() {
			return found
		}
	}
	return maxVisibility
}

// symbolicArguments chooses a value for each field, pattern and hash on first access, and advance enumerates every combination of choices. It
// treats patterns, hashes and nested paths as independent, so it may produce an infeasible combination, but omits no feasible one.
type symbolicArguments struct {
	evalContext *evalContext
	samples     map[*field][]*value
	choices     []choice
}

// choice is the current option for a variable: the sample index for a *field, or 1 if a pattern, hash or expression matches.
type choice struct {
	variable    any
	optionIndex int
}

func (a *symbolicArguments) getChoice(variable any) int {
	for _, c := range a.choices {
		if c.variable == variable {
			return c.optionIndex
		}
	}
	a.choices = append(a.choices, choice{variable: variable})
	return 0
}

// advance moves to the next combination in depth-first order. It returns false after the last one.
func (a *symbolicArguments) advance() bool {
	for len(a.choices) > 0 {
		last, options := &a.choices[len(a.choices)-1], 2
		if f, isField := last.variable.(*field); isField {
			if a.samples[f] == nil {
				a.samples[f] = a.evalContext.listSampleValues(f)
			}
			options = len(a.samples[f])
		}
		if last.optionIndex++; last.optionIndex < options {
			return true
		}
		a.choices = a.choices[:len(a.choices)-1]
	}
	return false
}

func (a *symbolicArguments) findValue(f *field) *value {
	if optionIndex := a.getChoice(f); optionIndex > 0 {
		return a.samples[f][optionIndex]
	}
	return nil // sample 0, the absent field, completes most searches before the other samples are built
}

func (a *symbolicArguments) matchesPattern(p *predicate, text *value) bool {
	if text.isSymbolic {
		return a.getChoice(p.text) == 1
	}
	return p.pattern.MatchString(text.text)
}

func (a *symbolicArguments) hasHash(hash string) bool { return a.getChoice(hash) == 1 }

// listSampleValues returns values of f that together produce every result of its predicates: absent, each operand,
// the values adjacent to each operand, and a string that equals no operand.
func (s *evalContext) listSampleValues(f *field) []*value {
	samples := []*value{nil, {kind: kindString, isSymbolic: true}}
	addOperands := func(c *criteria) {
		for _, p := range c.predicates {
			if p.field == f && p.pattern == nil {
				for _, operand := range p.operands {
					samples = append(append(samples, operand), operand.listAdjacentValues()...)
				}
			}
		}
	}
	for _, r := range s.rules {
		addOperands(&r.criteria)
	}
	for _, c := range append([]profileMatch{s.gatewayMatch}, s.contextMatches...) {
		for _, e := range c.conditional {
			addOperands(&e.criteria)
		}
	}
	return samples
}

func (v *value) listAdjacentValues() []*value {
	switch v.kind {
	case kindNumber:
		smaller, larger := *v, *v
		smaller.number.epsilon, larger.number.epsilon = -1, 1
		return []*value{&smaller, &larger}
	case kindBool:
		return []*value{newValue([]byte("true")), newValue([]byte("false"))}
	case kindObject, kindArray:
		return []*value{{kind: v.kind, isSymbolic: true}}
	}
	return nil
}
