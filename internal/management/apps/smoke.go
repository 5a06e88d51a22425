package apps

import (
	"context"
	"crypto/rand"
	"encoding/json/jsontext"
	"fmt"
	"slices"
	"strings"

	"toolgate/internal/access"
	"toolgate/internal/management/testcall"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// SmokeRequest is the input of RunExampleSmokeTest. AgentID defaults to the company's first active agent.
type SmokeRequest struct {
	ExampleRef
	AgentID ids.UUID `json:"agentId"`
}

// SmokeResult is the result of RunExampleSmokeTest. OK is true if every check passed.
type SmokeResult struct {
	ExampleID    string       `json:"exampleId"`
	OK           bool         `json:"ok"`
	AgentID      ids.UUID     `json:"agentId"`
	InvocationID string       `json:"invocationId"`
	Checks       []SmokeCheck `json:"checks"`
}

// SmokeCheck is the result of one assertion.
type SmokeCheck struct {
	Name           string `json:"name"`
	OK             bool   `json:"ok"`
	FailureMessage string `json:"problem,omitzero"`
}

func (out *SmokeResult) addCheck(name string, passed bool, failureFormat string, args ...any) {
	check := SmokeCheck{Name: name, OK: passed}
	if !passed {
		check.FailureMessage, out.OK = fmt.Sprintf(failureFormat, args...), false
	}
	out.Checks = append(out.Checks, check)
}

// RunExampleSmokeTest calls the example's read tool, and checks that the call was audited and that the write tool requires approval.
func (s *Service) RunExampleSmokeTest(ctx context.Context, actor access.Actor, in SmokeRequest) (out SmokeResult, err error) {
	example, err := s.findExample(ctx, actor, in.ExampleRef)
	if err != nil {
		return out, err
	}
	if !example.Installed {
		return out, apierror.Conflict("example_not_installed", "Install the example first")
	}
	if in.AgentID == "" {
		agent, err := s.findFirstAgent(ctx, actor)
		if err != nil {
			return out, err
		}
		in.AgentID = agent.ID
	}
	out = SmokeResult{ExampleID: example.ID, OK: true, AgentID: in.AgentID}
	connection := jsonapi.ByID{ID: example.ConnectionID}

	outcome, handle, err := s.TestCalls.CallTool(ctx, actor, testcall.CallRequest{
		ByID: connection, AgentID: in.AgentID, ToolName: example.readTool, IdempotencyKey: rand.Text(),
		Parameters: jsontext.Value(strings.ReplaceAll(example.readArguments, "$LINK", example.link)),
	})
	if err != nil {
		return out, err
	}
	handle.Close()
	out.InvocationID = outcome.InvocationID
	out.addCheck("read_is_allowed", outcome.Decision == "allowed", "The decision was %s (%s)", outcome.Decision, handle.Decision.ReasonCode)
	out.addCheck("read_succeeds", handle.Status == "succeeded", "The call's status is %s", handle.Status)

	audited, err := db.QueryValue[bool](ctx, s.Pool, `
		SELECT EXISTS (SELECT FROM audit_events WHERE company_id = $1 AND entity_id = $2)`, actor.CompanyID, outcome.InvocationID)
	if err != nil {
		return out, err
	}
	out.addCheck("read_is_audited", audited, "The audit trail has no event of the call")

	agentAccess, err := s.TestCalls.GetAccess(ctx, actor, testcall.AgentRef{ConnectionID: example.ConnectionID, AgentID: in.AgentID})
	out.addCheck("write_asks_first", slices.ContainsFunc(agentAccess.Access.Tools, func(t testcall.ToolAccess) bool {
		return t.ToolName == example.writeTool && t.Decision == "ask_first"
	}), "%s does not require approval", example.writeTool)
	return out, err
}
