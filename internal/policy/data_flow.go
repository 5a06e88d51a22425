package policy

import (
	"cmp"
	"encoding/json/jsontext"
	"time"

	"toolgate/internal/platform/apierror"
)

// TypeDataFlow is the type of a policy that restricts a call which sends data out, if its caller holds all ResultLabels.
const TypeDataFlow = "data_flow"

// The reason codes of data-flow rules.
const (
	ReasonDataFlowApproval = "requires_approval_data_flow"
	ReasonDataFlowBlocked  = "deny_data_flow"
)

const dataFlowExplanation = "The caller has received untrusted content and private data, and this tool can send data out."

// DataFlowMode is the mode of a connection's built-in data-flow rule. The first two are also the actions of a data_flow policy.
type DataFlowMode string

const (
	DataFlowRequireApproval DataFlowMode = "require_approval"
	DataFlowBlock           DataFlowMode = "block"
	DataFlowShadow          DataFlowMode = "shadow"
	DataFlowOff             DataFlowMode = "off"
)

// ConnectionRuleVersion is the ShadowResult.SavedAt of a connection's built-in rule, which has no other versions.
var ConnectionRuleVersion = time.Unix(0, 0)

// DataFlow is the input of the data-flow rules for one call. They do not restrict a call with the zero value.
type DataFlow struct {
	ToolLabels     Labels
	HeldLabels     Labels // those that the caller held when it submitted the call
	ConnectionMode DataFlowMode
}

func (f DataFlow) isRestricted() bool {
	return f.ToolLabels.Contains(SendsOut) && f.HeldLabels.Contains(ResultLabels)
}

// describeState returns why isRestricted is true or false.
func (f DataFlow) describeState() string {
	switch {
	case !f.ToolLabels.Contains(SendsOut):
		return "The tool does not send data out."
	case f.HeldLabels.Contains(ResultLabels):
		return dataFlowExplanation
	case f.HeldLabels.Contains(UntrustedContent):
		return "The caller has received untrusted content, but no private data."
	case f.HeldLabels.Contains(PrivateData):
		return "The caller has received private data, but no untrusted content."
	}
	return "The caller has received neither untrusted content nor private data."
}

func parseDataFlowConfig(raw jsontext.Value) (DataFlowMode, error) {
	const expected = "require_approval or block"
	action := DataFlowRequireApproval
	err := forEachKey("config", raw, func(path, key string, value jsontext.Value) (err error) {
		if key != "action" {
			return newUnknownKeyError(path)
		}
		if action, err = readValue[DataFlowMode](path, value, expected); err == nil && action != DataFlowRequireApproval && action != DataFlowBlock {
			err = apierror.InvalidField(path, "must be "+expected)
		}
		return err
	})
	return action, err
}

// applyDataFlow applies the matching data_flow policies, at any priority, and the connection's built-in rule. It never makes result less strict.
func (s *evalContext) applyDataFlow(result evalResult, args argumentSource) evalResult {
	if result.effect == Deny || !s.dataFlow.isRestricted() {
		return result
	}
	var approvalRule *rule
	for _, r := range s.rules {
		if r.dataFlowAction == "" {
			continue
		}
		switch match, failedPredicate := r.matchArguments(args); {
		case match == mismatched:
		case match == indeterminate:
			return newBlockedResult(r, failedPredicate)
		case r.dataFlowAction == DataFlowBlock:
			return evalResult{reason: ReasonDataFlowBlocked, rule: r}
		default:
			approvalRule = cmp.Or(approvalRule, r)
		}
	}
	switch mode := s.dataFlow.ConnectionMode; {
	case mode == DataFlowBlock:
		return evalResult{reason: ReasonDataFlowBlocked}
	case result.effect == Allow && (approvalRule != nil || mode == DataFlowRequireApproval):
		return evalResult{effect: RequireApproval, reason: ReasonDataFlowApproval, rule: approvalRule, quorums: result.quorums}
	}
	return result
}

// appendConnectionShadow adds the result of the connection's built-in rule, if it is in shadow mode and would change actualEffect.
func (s *evalContext) appendConnectionShadow(results []ShadowResult, actualEffect Effect) []ShadowResult {
	if s.dataFlow.ConnectionMode != DataFlowShadow || !s.dataFlow.isRestricted() || actualEffect != Allow {
		return results
	}
	return append(results, ShadowResult{ConnectionID: s.tool.ConnectionID, ActualEffect: Allow, ShadowEffect: RequireApproval, SavedAt: ConnectionRuleVersion})
}

// describeDataFlowStep completes the trace step of a data-flow rule whose selectors and conditions match the call.
func (s *evalContext) describeDataFlowStep(step Step) Step {
	step.Matched, step.Reason = s.dataFlow.isRestricted(), s.dataFlow.describeState()
	if step.Matched && !step.Decided {
		step.Reason += " Another rule decides, and is at least as strict."
	}
	return step
}

// appendConnectionRuleStep adds the trace step of the connection's built-in rule, if the tool sends data out.
func (s *evalContext) appendConnectionRuleStep(steps []Step, result evalResult) []Step {
	if !s.dataFlow.ToolLabels.Contains(SendsOut) {
		return steps
	}
	step := Step{Kind: TypeDataFlow, ID: s.tool.ConnectionID, Name: "dataFlow: " + string(s.dataFlow.ConnectionMode)}
	if s.dataFlow.ConnectionMode == DataFlowOff {
		step.Reason = "The connection's data-flow rule is off."
		return append(steps, step)
	}
	step.Decided = result.rule == nil && (result.reason == ReasonDataFlowApproval || result.reason == ReasonDataFlowBlocked)
	return append(steps, s.describeDataFlowStep(step))
}
