package manifest

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"fmt"
	"time"

	"toolgate/internal/management/dryrun"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

const testsKey = "tests"

// testCase is a simulated call and its expected decision.
type testCase struct {
	Name      string         `json:"name" validate:"max=160"`
	Tool      string         `json:"tool" validate:"notblank,max=1000"`
	Arguments jsontext.Value `json:"arguments" validate:"object"`
	dryrun.Caller
	At time.Time `json:"at,omitzero"` // time of the call, for rules with a time window; defaults to the current time

	Expect     string `json:"expect" validate:"oneof=allow deny require_approval"`
	ReasonCode string `json:"reasonCode"`
	Policy     string `json:"policy"` // name of the policy that is expected to decide
}

// TestResult is the result of one test case in the file.
type TestResult struct {
	Name     string          `json:"name"`
	Line     int             `json:"line"`
	Passed   bool            `json:"passed"`
	Failure  string          `json:"failure,omitzero"`
	Decision policy.Decision `json:"decision"`
}

// testSection is used only to decode test cases, which are not stored.
type testSection struct{ baseSection[testCase] }

func (*testSection) getLayout() layout { return layout{listKey: testsKey, nameKey: "name"} }

// runTests evaluates each test case against the uncommitted configuration in the session's transaction.
func runTests(ctx context.Context, s *session, evaluator *dryrun.Service) (results []TestResult, err error) {
	for _, source := range s.root.get(testsKey).getChildren() {
		test, err := newReconciler(s, &testSection{}).decode(ctx, source)
		if err != nil {
			return nil, err
		}
		request := test.BuildRequest(test.Tool, test.Arguments)
		request.At, request.IgnoreCounters = test.At, true
		result := TestResult{Name: cmp.Or(test.Name, test.Tool), Line: source.line}
		if evaluation, err := evaluator.Evaluate(ctx, s.actor, request); apierror.From(err) != nil {
			result.Failure = "the call would be rejected before policy evaluation: " + err.Error()
		} else if err != nil {
			return nil, err
		} else {
			result.Decision = evaluation.Decision.Decision
			result.Failure = test.describeMismatch(result.Decision, s.names)
		}
		result.Passed = result.Failure == ""
		results = append(results, result)
	}
	return results, nil
}

// describeMismatch returns how d differs from the expected decision, or "" if the test passes.
// A call with an unknown tool or caller is denied, but does not satisfy "expect: deny".
func (t testCase) describeMismatch(d policy.Decision, names *nameIndex) string {
	var decidingPolicyID ids.UUID
	if d.PolicyExplanation != nil {
		decidingPolicyID = d.PolicyExplanation.PolicyID
	}
	actual := fmt.Sprintf("%s (%s): %s", d.Effect, d.ReasonCode, d.Explanation)
	switch {
	case d.ReasonCode == policy.ReasonMissingTool && t.ReasonCode != d.ReasonCode:
		return fmt.Sprintf("no connection is known to provide the tool %q", t.Tool)
	case d.ReasonCode == dryrun.ReasonNoGateway || d.ReasonCode == dryrun.ReasonNoAgent:
		return d.Explanation
	case d.Effect.String() != t.Expect:
		return fmt.Sprintf("expected %s, got %s", t.Expect, actual)
	case t.ReasonCode != "" && t.ReasonCode != d.ReasonCode:
		return fmt.Sprintf("expected the reason %s, got %s", t.ReasonCode, actual)
	case t.Policy != "" && t.Policy != names.byID[decidingPolicyID].name:
		return fmt.Sprintf("expected the policy %q to decide, got %s", t.Policy, actual)
	}
	return ""
}
