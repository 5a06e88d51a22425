package snapshot

import (
	"encoding/json/jsontext"
	"errors"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/redact"
	"toolgate/internal/policy"
)

// Snapshot is one company's immutable configuration at one config version.
type Snapshot struct {
	Version  int64
	Engine   *policy.Engine
	Catalog  *catalog.Catalog
	Gateways map[ids.UUID]*gateway.Compiled

	groupsByUser       map[ids.UUID]*policy.Groups
	companyInactive    bool
	inactivePrincipals map[ids.UUID]bool // agent and user IDs
}

// BuildCaller converts actor to the policy engine's Caller.
func (s *Snapshot) BuildCaller(actor access.Actor) policy.Caller {
	actorType, _ := actor.GetPrincipal()
	caller := policy.Caller{
		ActorType: actorType, AgentID: actor.AgentID, UserID: actor.UserID, Groups: s.GetUserGroups(actor.UserID), TokenID: actor.TokenID,
		ProjectID: actor.ProjectID, RoutineID: actor.RoutineID, IssueID: actor.IssueID,
	}
	if g := s.Gateways[actor.GatewayID]; g != nil {
		caller.Gateway = &g.PolicyGateway
	}
	return caller
}

// IsCallerInactive reports whether the caller's agent, user or company is inactive, in which case all its calls are denied.
func (s *Snapshot) IsCallerInactive(caller policy.Caller) bool {
	return s.companyInactive || s.inactivePrincipals[caller.AgentID] || s.inactivePrincipals[caller.UserID]
}

// ApplyMandatoryChecks applies the checks that no policy can override: the caller is active, the gateway accepts its token,
// the egress rules allow arguments, and an account is available. It returns that account unless the result is a denial.
func (s *Snapshot) ApplyMandatoryChecks(decision policy.Decision, tool *catalog.Tool, caller policy.Caller, arguments jsontext.Value) (policy.Decision, *catalog.ProviderAccount) {
	if decision.Effect == policy.Deny {
		return decision, nil
	}
	if s.companyInactive {
		return NewDenial(decision, "deny_company_paused", "The company is paused."), nil
	}
	if s.inactivePrincipals[caller.UserID] {
		return NewDenial(decision, "deny_caller_revoked", "The user that this call is made for is no longer an active member."), nil
	}
	if s.inactivePrincipals[caller.AgentID] {
		return NewDenial(decision, "deny_agent_inactive", "The agent is paused or terminated."), nil
	}
	if err := s.checkGatewayToken(caller); errors.Is(err, gateway.ErrDisabled) {
		return NewDenial(decision, "deny_gateway_disabled", "The gateway is not active, or has this kind of token disabled."), nil
	} else if errors.Is(err, gateway.ErrUserNotAllowed) {
		return NewDenial(decision, "deny_caller_revoked", "The gateway does not allow the user."), nil
	} else if err != nil {
		return NewDenial(decision, "deny_caller_revoked", "The caller is not an active member, or is a viewer."), nil
	}
	if validator, ok := tool.Connection.Upstream.(connectors.DestinationValidator); ok {
		if err := validator.CheckDestination(arguments); err != nil {
			return NewDenial(decision, connectors.CodeEgressDenied, redact.RedactText(err.Error())), nil // redacted, since the error contains the URL
		}
	}
	account, err := tool.Connection.SelectAccount(caller.AgentID, caller.UserID)
	if err != nil {
		return NewDenial(decision, apierror.From(err).Code, err.Error()), nil
	}
	return decision, account
}

func (s *Snapshot) checkGatewayToken(caller policy.Caller) error {
	switch {
	case caller.Gateway == nil:
		return nil
	case caller.ActorType == policy.ActorUser:
		return s.Gateways[caller.Gateway.ID].CheckToken(caller.TokenID, caller.UserID)
	}
	return s.Gateways[caller.Gateway.ID].CheckToken(caller.TokenID, "")
}

// NewDenial returns a denial that retains the EffectiveProfileIDs of decision.
func NewDenial(decision policy.Decision, reasonCode, explanation string) policy.Decision {
	return policy.Decision{Effect: policy.Deny, ReasonCode: reasonCode, Explanation: explanation, EffectiveProfileIDs: decision.EffectiveProfileIDs}
}
