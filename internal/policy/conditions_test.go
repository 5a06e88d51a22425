package policy_test

import (
	"encoding/json/jsontext"
	"fmt"
	"math/big"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// The effect of a require_approval policy combined with an allow-all profile, for each result of its conditions.
const (
	onMatch         = policy.RequireApproval
	onMismatch      = policy.Allow
	onIndeterminate = policy.Deny
)

func decideEffect(t testing.TB, r rule, call policy.Call) policy.Effect {
	require.NoError(t, buildPolicies(r)[0].Validate())
	return compileEngine([]rule{r}, allowAllProfiles).Decide(call, now).Effect
}

func TestSelectors(t *testing.T) {
	for selectors, expected := range map[string]policy.Effect{
		`{}`: onMatch, `{"actorType":"agent"}`: onMatch, `{"actorTypes":["user","system"]}`: onMismatch,
		`{"agentId":"$AGENT"}`: onMatch, `{"agentIds":["$other","$agent"]}`: onMatch, `{"agentId":"$other"}`: onMismatch,
		`{"userId":"$user","tokenId":"$token"}`: onMatch, `{"userId":"$user","tokenId":"$other"}`: onMismatch,
		`{"projectId":"$project","routineId":"$routine","issueId":"$issue"}`: onMatch, `{"gatewayId":"$gateway"}`: onMismatch,
		`{"applicationId":"$application","connectionId":"$connection","catalogEntryId":"$entry"}`: onMatch,
		`{"applicationKey":"wiki","providerType":"mcp_remote_http","riskLevel":"write"}`:          onMatch,
		`{"riskLevel":"medium"}`: onMismatch, `{"toolName":"wiki"}`: onMismatch, `{"toolName":"Write"}`: onMismatch,
		`{"toolName":"wiki.write","toolNames":["wiki__write"]}`: onMatch, `{"toolName":"write","toolNames":["read"]}`: onMismatch,
	} {
		assert.Equal(t, expected, decideEffect(t, approvalRule.withSelectors(selectors), newCall("")), selectors)
	}
}

func TestConditionGroups(t *testing.T) {
	for conditions, expected := range map[string]policy.Effect{
		`{"actor":{"actorType":"agent","agentIds":["$agent"]}}`:            onMatch,
		`{"actor":{"actorType":"agent"},"risk":{"max":"read"}}`:            onMismatch,
		`{"context":{"requireIssue":true,"projectId":"$project"}}`:         onMatch,
		`{"context":{"requireRoutine":true}}`:                              onMismatch,
		`{"context":{"requireRoutine":false}}`:                             onMatch,
		`{"risk":{"levels":["write","high"]}}`:                             onMatch,
		`{"risk":{"levels":["medium"]}}`:                                   onMismatch,
		`{"risk":{"max":"medium","isWrite":true,"isDestructive":false}}`:   onMatch,
		`{"risk":{"isWrite":false}}`:                                       onMismatch,
		`{"credentialScope":{"connectionIds":["$connection"]}}`:            onMatch,
		`{"credentialScope":{"applicationKey":"mail"}}`:                    onMismatch,
		`{"trustBoundary":{"remoteHttpOnly":true}}`:                        onMatch,
		`{"trustBoundary":{"paperclipSelfOnly":true}}`:                     onMismatch,
		`{"timeWindow":{"startAt":"2030-01-02T13:00:00+01:00"}}`:           onMatch,
		`{"timeWindow":{"startAt":"2030-01-02T12:00:01Z"}}`:                onMismatch,
		`{"timeWindow":{"endAt":"2030-01-02T12:00:00Z"}}`:                  onMatch,
		`{"timeWindow":{"endAt":"2030-01-02T11:59:59Z"}}`:                  onMismatch,
		`{"timeWindow":{"daysOfWeekUtc":[3],"startHourUtc":12}}`:           onMatch,
		`{"timeWindow":{"daysOfWeekUtc":[0,6]}}`:                           onMismatch,
		`{"timeWindow":{"endHourUtc":12}}`:                                 onMismatch,
		`{"timeWindow":{"startHourUtc":22,"endHourUtc":13}}`:               onMatch,
		`{"timeWindow":{"startHourUtc":22,"endHourUtc":6}}`:                onMismatch,
		`{"timeWindow":{"startHourUtc":12,"endHourUtc":12}}`:               onMismatch,
		`{"args":{"fieldExists":["a"]},"arguments":{"fieldAbsent":["b"]}}`: onMatch,
		`{"args":{"fieldExists":["b"]},"arguments":{"fieldAbsent":["b"]}}`: onMismatch,
	} {
		call := newCall(`{"a":1}`)
		call.Caller.RoutineID = ""
		assert.Equal(t, expected, decideEffect(t, rule{kind: approvalRule.kind, conditions: conditions}, call), conditions)
	}
}

var argumentCases = []struct {
	predicates, arguments string
	expected              policy.Effect
}{
	{`{"fieldEquals":{"a":"x"}}`, `{"a":"x"}`, onMatch},
	{`{"fieldEquals":{"a":"x"}}`, ` { "\u0061" : "\u0078" } `, onMatch},
	{`{"fieldEquals":{"a":"x"}}`, `{"a":"X"}`, onMismatch},
	{`{"fieldEquals":{"a":"x"}}`, `{}`, onMismatch},
	{`{"fieldEquals":{"a":"x"}}`, `{"a":["x"]}`, onIndeterminate},
	{`{"fieldEquals":{"a":"x"}}`, `{"a":null}`, onIndeterminate},
	{`{"fieldEquals":{"a":"x"}}`, `{"A":"x"}`, onIndeterminate},
	{`{"fieldEquals":{"a":"x"}}`, `{"a":"y","A":"x"}`, onIndeterminate},
	{`{"fieldEquals":{"a":"x"}}`, `{"A":"x","a":"y"}`, onIndeterminate},
	{`{"fieldEquals":{"key":"x"}}`, `{"\u212aey":"x"}`, onIndeterminate},
	{`{"fieldEquals":{"a":true}}`, `{"a":false}`, onMismatch},
	{`{"fieldEquals":{"a":true}}`, `{"a":"true"}`, onIndeterminate},
	{`{"fieldEquals":{"a":null}}`, `{"a":null}`, onMatch},
	{`{"fieldEquals":{"a":null}}`, `{"a":1}`, onMismatch},
	{`{"fieldEquals":{"a":100}}`, `{"a":1.00e2}`, onMatch},
	{`{"fieldEquals":{"a":0}}`, `{"a":-0.0}`, onMatch},
	{`{"fieldEquals":{"a":4611686018427387907}}`, `{"a":4611686018427387907}`, onMatch},
	{`{"fieldEquals":{"a":4611686018427387907}}`, `{"a":4611686018427387904}`, onMismatch},
	{`{"fieldEquals":{"a":{"b":1,"c":[1,2]}}}`, `{"a":{"c":[1,2.0],"b":1}}`, onMatch},
	{`{"fieldEquals":{"a":{"b":1,"c":[1,2]}}}`, `{"a":{"b":1,"c":[2,1]}}`, onMismatch},
	{`{"fieldEquals":{"a":{"b":1,"c":[1,2]}}}`, `{"a":{"b":1}}`, onMismatch},
	{`{"fieldEquals":{"a":{"b":1}}}`, `{"a":{"B":1}}`, onIndeterminate},
	{`{"fieldEquals":{"a":[1]}}`, `{"a":["1"]}`, onIndeterminate},
	{`{"fieldEquals":{"a":[]}}`, `{"a":[ ]}`, onMatch},
	{`{"fieldEquals":{"a":[]}}`, `{"a":[0]}`, onMismatch},
	{`{"fieldEquals":{"to.1.name":"x"}}`, `{"to":[0, {"name":"x"}]}`, onMatch},
	{`{"fieldEquals":{"to.1.name":"x"}}`, `{"to":[{"name":"x"}]}`, onMismatch},
	{`{"fieldEquals":{"to.name":"x"}}`, `{"to":[{"name":"x"}]}`, onIndeterminate},
	{`{"fieldEquals":{"to.name":"x"}}`, `{"To":{"name":"x"}}`, onIndeterminate},
	{`{"fieldEquals":{"to.name":"x"}}`, `{"to":null}`, onMismatch},
	{`{"fieldEquals":{"body.n":1}}`, `{"body":"{\"n\":1}"}`, onIndeterminate},
	{`{"fieldEquals":{"a":1,"b":1}}`, `{"a":"1","b":2}`, onMismatch},
	{`{"fieldNotEquals":{"a":1}}`, `{}`, onMatch},
	{`{"fieldNotEquals":{"a":1}}`, `{"a":1}`, onMismatch},
	{`{"fieldNotEquals":{"a":1}}`, `{"a":"1"}`, onIndeterminate},
	{`{"fieldIn":{"a":["x",2]}}`, `{"a":2}`, onMatch},
	{`{"fieldIn":{"a":["x",2]}}`, `{"a":"y"}`, onMismatch},
	{`{"fieldIn":{"a":["x",2]}}`, `{"a":[2]}`, onIndeterminate},
	{`{"fieldMatches":{"a":"prod|live"}}`, `{"a":"eu-prod-1"}`, onMatch},
	{`{"fieldMatches":{"a":"^prod"}}`, `{"a":"eu-prod-1"}`, onMismatch},
	{`{"fieldMatches":{"a":"1"}}`, `{"a":1}`, onIndeterminate},
	{`{"fieldExists":["a"]}`, `{"a":null}`, onMatch},
	{`{"fieldExists":["force"]}`, `{"FORCE":true}`, onIndeterminate},
	{`{"fieldAbsent":["a"]}`, `{"b":{"a":1}}`, onMatch},
	{`{"fieldAbsent":["a"]}`, `{"A":1}`, onIndeterminate},
	{`{"fieldGreaterThan":{"a":100}}`, `{"a":100}`, onMismatch},
	{`{"fieldGreaterThan":{"a":100}}`, `{"a":100.000000000000000000001}`, onMatch},
	{`{"fieldGreaterThan":{"a":100}}`, `{"a":1e999999999999999999999}`, onMatch},
	{`{"fieldGreaterThan":{"a":100}}`, `{"a":0e999999999999999999999}`, onMismatch},
	{`{"fieldGreaterThan":{"a":0}}`, `{"a":1E-999999999999999999999}`, onMatch},
	{`{"fieldGreaterThan":{"a":100}}`, `{"a":"101"}`, onIndeterminate},
	{`{"fieldLessThan":{"a":-1}}`, `{"a":-1.5}`, onMatch},
	{`{"fieldLessThan":{"a":0.05}}`, `{"a":0.5e-1}`, onMismatch},
}

func TestArgumentConditions(t *testing.T) {
	for _, c := range argumentCases {
		assert.Equal(t, c.expected, decideEffect(t, approvalRule.withArgumentConditions(c.predicates), newCall(c.arguments)), "%s on %s", c.predicates, c.arguments)
	}
}

// FuzzConditions verifies that invalid conditions deny, that equivalent encodings of the arguments get the same
// decision, and that a tool is visible if a call to it is allowed.
func FuzzConditions(f *testing.F) {
	for _, c := range argumentCases {
		f.Add(approvalRule.withArgumentConditions(c.predicates).conditions, c.arguments)
	}
	f.Add(`{"timeWindow":{"daysOfWeekUtc":[-1]},"risk":{"max":7}}`, `{}`)
	f.Fuzz(func(t *testing.T, conditions, arguments string) {
		call := newCall(arguments)
		if call.Arguments.Kind() != '{' || !call.Arguments.IsValid() {
			return
		}
		r := rule{kind: policy.TypeAllow, conditions: conditions}
		engine := compileEngine([]rule{r}, nil)
		d, _ := engine.Explain(call, now)
		if policy.ValidateConditions(expandJSON(conditions)) != nil {
			require.Equal(t, policy.ReasonBlocked, d.ReasonCode)
		}
		if d.Allowed {
			require.Equal(t, policy.Allowed, engine.NewVisibilityFunc(call.Caller, now)(call.Tool))
		}
		var err error
		call.Arguments, err = jsonapi.Canonicalize(call.Arguments)
		require.NoError(t, err)
		require.Equal(t, d.ReasonCode, engine.Decide(call, now).ReasonCode)
	})
}

func FuzzNumberComparisonMatchesBigRat(f *testing.F) {
	numbers := []string{"0", "-0.0", "1", "10", "1e1", "0.10", "1E-1", "-1", "-1.01", "9007199254740993", "9007199254740992", "0.001e+3", "19", "2"}
	for _, a := range numbers {
		for _, b := range numbers {
			f.Add(a, b)
		}
	}
	f.Fuzz(func(t *testing.T, literal, bound string) {
		var exact [2]big.Rat
		for i, text := range []string{literal, bound} {
			_, exponent, _ := strings.Cut(strings.ToLower(text), "e")
			if v := jsontext.Value(text); v.Kind() != '0' || !v.IsValid() || len(exponent) > 2 || len(text) > 100 {
				return
			}
			_, ok := exact[i].SetString(strings.TrimSpace(text))
			require.True(t, ok)
		}
		for operator, order := range map[string]int{"fieldLessThan": -1, "fieldEquals": 0, "fieldGreaterThan": 1} {
			actual := decideEffect(t, approvalRule.withArgumentConditions(fmt.Sprintf(`{%q:{"n":%s}}`, operator, bound)), newCall(`{"n":`+literal+`}`))
			require.Equal(t, exact[0].Cmp(&exact[1]) == order, actual == onMatch, "%s %s %s", literal, operator, bound)
		}
	})
}
