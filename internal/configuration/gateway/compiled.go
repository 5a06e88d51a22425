package gateway

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/vault"
	"toolgate/internal/policy"
)

const (
	sessionIDHeader = "X-Paperclip-Gateway-Session-Id"
	toolNameHeader  = "X-Paperclip-Tool-Name"
)

// Compiled is an immutable gateway at one config version, with the token, member and secret data needed to serve it.
type Compiled struct {
	Gateway
	PolicyGateway policy.Gateway

	memberRoles   map[ids.UUID]access.Role      // the users who may call the company's gateways with their own credentials
	signInUsers   map[ids.UUID]bool             // the members who may sign in to this gateway
	tokens        map[ids.UUID]tokenConstraints // omits tokens that have no constraint
	sealedSecrets map[secrets.Ref]secrets.Sealed
}

type tokenConstraints struct {
	Issuer       string // set for an OAuth link
	SingleAction string // set if the token is restricted to one action
}

// Load returns a company's gateways by ID. It runs several queries, so q should be a repeatable-read transaction.
func Load(ctx context.Context, q db.Querier, companyID ids.UUID) (map[ids.UUID]*Compiled, error) {
	stored, err := db.QueryAll[Gateway](ctx, q, `SELECT `+gatewayColumns+` FROM gateways WHERE company_id = $1`, companyID)
	if err != nil || len(stored) == 0 {
		return nil, err
	}
	tokens, err := db.QueryValue[map[ids.UUID]tokenConstraints](ctx, q, `
		SELECT json_object_agg(id, json_build_object('Issuer', issuer, 'SingleAction', CASE WHEN cardinality(allowed_actions) = 1 THEN allowed_actions[1] END))
		FROM gateway_tokens WHERE company_id = $1 AND (issuer IS NOT NULL OR cardinality(allowed_actions) = 1)`, companyID)
	if err != nil {
		return nil, err
	}
	var memberRoles map[ids.UUID]access.Role
	if slices.ContainsFunc(stored, func(g Gateway) bool { return g.AuthConfig.allowsMembers() || g.AuthConfig.UsesSignIn() }) {
		memberRoles, err = db.QueryValue[map[ids.UUID]access.Role](ctx, q, `
			SELECT json_object_agg(principal_id, membership_role) FROM memberships WHERE `+canCallToolsSQL, companyID)
		if err != nil {
			return nil, err
		}
	}
	signInUsers, err := loadSignInUsers(ctx, q, companyID, stored)
	if err != nil {
		return nil, err
	}
	var secretRefs []secrets.Ref
	for _, g := range stored {
		secretRefs = append(secretRefs, g.HeaderPolicy.listSecretRefs()...)
	}
	sealed, err := secrets.LoadSealed(ctx, q, companyID, secretRefs)
	gateways := make(map[ids.UUID]*Compiled, len(stored))
	for _, g := range stored {
		policyGateway := policy.Gateway{ID: g.ID, ProfileID: g.ProfileID, Mode: g.DefaultProfileMode, AppliesUserBindings: g.AuthConfig.SignIn.Enabled}
		gateways[g.ID] = &Compiled{Gateway: g, PolicyGateway: policyGateway, memberRoles: memberRoles, signInUsers: signInUsers[g.ID], tokens: tokens, sealedSecrets: sealed}
	}
	return gateways, err
}

// AllowsAction reports whether a token's allowedActions include the action.
func (g *Compiled) AllowsAction(tokenID ids.UUID, action string) bool {
	singleAction := g.tokens[tokenID].SingleAction
	return singleAction == "" || singleAction == action
}

// Call contains the data about one call that a gateway may forward to the upstream.
type Call struct {
	ID, ToolName       string
	Caller             access.Actor
	PassthroughHeaders http.Header // the result of HeaderPolicy.FilterRequestHeaders
}

// BuildHeaders returns the upstream request headers for call, and the secret values in them.
// Static headers override passthrough headers, and metadata headers override both. An error is a *connectors.Failure.
func (g *Compiled) BuildHeaders(keys *vault.Keys, call Call) (headers http.Header, secretValues []string, err error) {
	headers = http.Header{}
	maps.Copy(headers, call.PassthroughHeaders)
	for _, static := range g.HeaderPolicy.StaticHeaders {
		if static.Value != nil {
			headers.Set(static.Name, *static.Value)
			continue
		}
		value, err := g.unsealHeader(keys, static)
		if err != nil {
			return nil, nil, err
		}
		headers.Set(static.Name, value)
		// An upstream may echo a value such as "Bearer abc" without its scheme.
		secretValues = append(secretValues, value)
		if scheme, credential, _ := strings.Cut(value, " "); strings.EqualFold(scheme, "Bearer") || strings.EqualFold(scheme, "Basic") {
			secretValues = append(secretValues, credential)
		}
	}
	for _, m := range g.listMetadataHeaders(call) {
		if m.forward && m.value != "" {
			headers.Set(m.name, m.value)
		}
	}
	return headers, secretValues, nil
}

func (g *Compiled) unsealHeader(keys *vault.Keys, header StaticHeader) (string, error) {
	value, err := g.sealedSecrets[secrets.Ref{ID: header.ValueRef}].Unseal(keys)
	if err != nil {
		return "", &connectors.Failure{Effect: connectors.EffectNone, Code: catalog.CodeMissingSecret,
			Message: "The secret in the gateway's " + header.Name + " header was deleted or cannot be unsealed"}
	}
	if value = strings.TrimSpace(value); !httpguts.ValidHeaderFieldValue(value) {
		return "", &connectors.Failure{Effect: connectors.EffectNone, Code: catalog.CodeInvalidSecret,
			Message: "The secret in the gateway's " + header.Name + " header contains characters that are invalid in a header"}
	}
	return value, nil
}

type metadataHeader struct {
	name, value string
	forward     bool
}

func (g *Compiled) listMetadataHeaders(call Call) []metadataHeader {
	p, actor := g.MetadataPolicy, call.Caller
	return []metadataHeader{
		{"X-Paperclip-Company-Id", string(actor.CompanyID), p.ForwardCompanyID},
		{"X-Paperclip-Gateway-Id", string(actor.GatewayID), p.ForwardGatewayID},
		{"X-Paperclip-Project-Id", string(actor.ProjectID), p.ForwardProjectID},
		{"X-Paperclip-Issue-Id", string(actor.IssueID), p.ForwardIssueID},
		{"X-Paperclip-Agent-Id", string(actor.AgentID), p.ForwardAgentID},
		{"X-Paperclip-Run-Id", string(actor.RunID), p.ForwardRunID},
		{"X-Paperclip-Correlation-Id", call.ID, p.ForwardCorrelationID},
		{sessionIDHeader, string(actor.TokenID), g.generatesHeader(sessionIDHeader)},
		{toolNameHeader, call.ToolName, g.generatesHeader(toolNameHeader)},
	}
}

func (g *Compiled) generatesHeader(name string) bool {
	list := g.HeaderPolicy.GeneratedMetadata
	return list.Enabled && (len(list.AllowedHeaders) == 0 ||
		slices.ContainsFunc(list.AllowedHeaders, func(allowed string) bool { return strings.EqualFold(allowed, name) }))
}

// Errors for a token that may be authentic, but that the gateway does not accept.
var (
	ErrWrongGateway = apierror.New(apierror.KindUnauthenticated, "gateway_token_invalid", "The token is not valid here")
	ErrDisabled     = apierror.New(apierror.KindUnauthenticated, "gateway_disabled", "The gateway is not active, or has this kind of token disabled")
	errNotMember    = apierror.New(apierror.KindForbidden, "gateway_member_inactive", "The token's user is not an active member of the company, or is a viewer")
)

// canCallToolsSQL tests that a membership is that of a user of company $1 who may call tools. selectCallerMembers selects those users.
const (
	canCallToolsSQL     = `company_id = $1 AND principal_type = 'user' AND status = 'active' AND membership_role <> 'viewer'`
	selectCallerMembers = `SELECT principal_id FROM memberships WHERE ` + canCallToolsSQL
)

// CheckToken returns an error if the gateway no longer accepts tokenID. userID is the token's member, or empty.
// It is called for each request, and again before a call that has waited is sent.
func (g *Compiled) CheckToken(tokenID, userID ids.UUID) error {
	var isAllowed bool
	switch auth, issuer := g.AuthConfig, g.tokens[tokenID].Issuer; {
	case identity.IsSignedInClient(tokenID), tokenID == "" && userID != "" && !auth.allowsMembers():
		return g.CheckSignIn(userID)
	case issuer != "":
		isAllowed = auth.OAuth.Enabled && auth.OAuth.Issuer == issuer
	case userID == "":
		isAllowed = auth.Bearer.Enabled
	case tokenID == "": // a dry run
		isAllowed = auth.allowsMembers()
	default:
		isAllowed = auth.allowsPersonalTokens()
	}
	switch {
	case g.Status != "active" || !isAllowed:
		return ErrDisabled
	case userID != "" && g.memberRoles[userID] == "":
		return errNotMember
	case g.memberRoles[userID] == access.CallerRole && !g.signInUsers[userID]:
		return ErrUserNotAllowed
	}
	return nil
}
