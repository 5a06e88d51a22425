package oauthclient

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/oauthclient/provider"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// RequireRun rejects an actor without a run, and a claimedRunID that differs from the run of the actor's token.
func RequireRun(actor access.Actor, claimedRunID string) error {
	if actor.RunID == "" {
		return apierror.New(apierror.KindUnauthenticated, "run_id_required", "Agent run id required")
	}
	if claimedID, _ := ids.Parse(claimedRunID); claimedRunID != "" && claimedID != actor.RunID {
		return apierror.New(apierror.KindForbidden, "run_id_mismatch", "X-Paperclip-Run-Id is not the run of this token")
	}
	return nil
}

// AgentAuthorization is an agent's request that a user authorize a connection.
type AgentAuthorization struct {
	jsonapi.ByID
	// SubjectUserID is the user who must authorize. If the run has a user, it must be that user.
	SubjectUserID ids.UUID `json:"subjectUserId"`
	AuthorizationOptions
}

// AuthorizationLink is an authorization URL that an agent forwards to a user.
type AuthorizationLink struct {
	URL     string  `json:"url"`
	Handoff Handoff `json:"handoff"`
}

// Handoff identifies the signed-in user who must open the URL, and its expiry time.
type Handoff struct {
	UserID    ids.UUID  `json:"userId"`
	ExpiresAt time.Time `json:"expiresAt"`
}

// StartForAgent starts an authorization with the subject user's permissions. Only that user can complete it.
func (s *Service) StartForAgent(ctx context.Context, actor access.Actor, in AgentAuthorization) (AuthorizationLink, error) {
	if _, _, err := s.findInstalledConnection(ctx, actor, in.ID); err != nil {
		return AuthorizationLink{}, err
	}
	subject := cmp.Or(in.SubjectUserID, actor.UserID)
	if subject == "" {
		return AuthorizationLink{}, apierror.InvalidField("subjectUserId", "is required, since the run has no user")
	}
	if actor.UserID != "" && subject != actor.UserID {
		return AuthorizationLink{}, errSubjectNotPermitted
	}
	user, err := s.resolveMember(ctx, access.Actor{Kind: access.Browser, UserID: subject}, actor.CompanyID)
	if err != nil {
		return AuthorizationLink{}, err
	}
	started, err := s.startAuthorization(ctx, actor, user, NewAuthorization{ByID: in.ByID, AuthorizationOptions: in.AuthorizationOptions})
	return AuthorizationLink{URL: started.AuthorizationURL, Handoff: Handoff{UserID: subject, ExpiresAt: started.ExpiresAt}}, err
}

var errSubjectNotPermitted = apierror.New(apierror.KindForbidden, "subject_not_permitted", "The agent's run is not for this user or identity")

// findInstalledConnection returns the connection if it is installed for actor's agent, or a not-found error.
func (s *Service) findInstalledConnection(ctx context.Context, actor access.Actor, connectionID ids.UUID) (*snapshot.Snapshot, *catalog.CompiledConnection, error) {
	snap, err := s.Snapshots.Get(ctx, actor)
	if err != nil {
		return nil, nil, err
	}
	connection := snap.Catalog.FindConnection(connectionID)
	if connection == nil || !connection.Installs.IncludesAgent(actor.AgentID) {
		return nil, nil, apierror.NotFound("Connection")
	}
	return snap, connection, nil
}

const (
	// CodeUseEnvLease is the error code for a token request on a connection without token exchange.
	CodeUseEnvLease = "use_env_lease"

	defaultMaxTTLSeconds = 3600
)

var errNoExchange = apierror.Conflict(CodeUseEnvLease,
	"This connection mints no tokens, and its stored credential is never returned. Call its tools, or give the credential to a stdio runtime")

// TokenRequest is a request for a short-lived token of the account that the run's calls would use.
type TokenRequest struct {
	jsonapi.ByID
	Scope ScopeList `json:"scope" validate:"max=100"`
	// Subject and GrantID do not select the account. If set, they must match the selected account.
	Subject *struct {
		Type   string   `json:"type" validate:"oneof=app user"`
		UserID ids.UUID `json:"userId"`
	} `json:"subject"`
	GrantID ids.UUID `json:"grantId"`
	// RequestedTTLSeconds is the maximum acceptable lifetime. Token exchange has no parameter to request one.
	RequestedTTLSeconds int `json:"requestedTtlSeconds" validate:"min=0"`
}

// ScopeList is a list of scopes. In JSON it may also be one space-separated string.
type ScopeList []string

// UnmarshalJSONFrom implements json.UnmarshalerFrom.
func (l *ScopeList) UnmarshalJSONFrom(dec *jsontext.Decoder) error {
	if dec.PeekKind() != '"' {
		return json.UnmarshalDecode(dec, (*[]string)(l))
	}
	text, err := dec.ReadToken()
	*l = strings.Fields(text.String())
	return err
}

// MintedToken is a token that an agent can send directly to the upstream.
type MintedToken struct {
	Status       string    `json:"status"`
	ConnectionID ids.UUID  `json:"connectionId"`
	GrantID      ids.UUID  `json:"grantId"`
	Token        string    `json:"token"`
	TokenType    string    `json:"tokenType"`
	ExpiresAt    time.Time `json:"expiresAt"`
	TTLSeconds   int       `json:"ttlSeconds"`
	Scope        []string  `json:"scope"`
}

// issuanceDetails is the audit detail of a token request.
type issuanceDetails struct {
	Path      string    `json:"path"`
	GrantID   ids.UUID  `json:"grantId,omitzero"`
	Scope     []string  `json:"scope,omitzero"`
	ExpiresAt time.Time `json:"expiresAt,omitzero"`
	ownerID   ids.UUID
}

// Mint exchanges the account's token for one with narrower scopes. It audits every request, and returns no token unless the event was written.
func (s *Service) Mint(ctx context.Context, actor access.Actor, in TokenRequest) (MintedToken, error) {
	snap, connection, err := s.findInstalledConnection(ctx, actor, in.ID)
	if err != nil {
		return MintedToken{}, err
	}
	details := issuanceDetails{Path: "static"}
	var minted MintedToken
	if err = errNoExchange; connection.OAuth != nil && connection.OAuth.Exchange != nil {
		details.Path = "exchange"
		minted, err = s.mintToken(ctx, actor, snap, connection, in, &details)
	}
	event := audit.Event{
		Action: audit.TokenIssued, Outcome: audit.Allowed, ReasonCode: "minted", EntityType: "tool_connection", EntityID: string(in.ID),
		ApplicationID: connection.ApplicationID, ConnectionID: in.ID, ToolName: policy.MintToolName, OwnerID: details.ownerID, Details: details,
	}
	switch apiErr := apierror.From(err); {
	case err == nil:
	case apiErr == nil:
		return MintedToken{}, err
	case apiErr.Kind.IsServerError():
		event.Outcome, event.ReasonCode = audit.Failed, apiErr.Code
	default:
		event.Outcome, event.ReasonCode = audit.Blocked, apiErr.Code
	}
	if _, err := audit.RecordEvent(ctx, s.Pool, actor, event); err != nil {
		return MintedToken{}, err
	}
	return minted, err
}

func (s *Service) mintToken(ctx context.Context, actor access.Actor, snap *snapshot.Snapshot, connection *catalog.CompiledConnection, in TokenRequest, details *issuanceDetails) (MintedToken, error) {
	exchange, scopes := connection.OAuth.Exchange, []string(in.Scope)
	if len(scopes) == 0 {
		scopes = exchange.Scopes
	}
	if err := provider.ValidateScopes("scope", scopes, exchange.Scopes); err != nil {
		return MintedToken{}, err
	}
	scopes = provider.MergeScopes(scopes) // sorted and deduplicated, so that policies see a canonical value
	account, err := s.authorizeMint(ctx, actor, snap, connection, scopes)
	if err != nil {
		return MintedToken{}, err
	}
	details.GrantID, details.ownerID, details.Scope = account.ID, account.OwnerID, scopes
	switch {
	case account.OAuth == nil:
		return MintedToken{}, errNoExchange
	case cmp.Or(in.GrantID, account.ID) != account.ID, in.Subject != nil && in.Subject.UserID != account.OwnerID:
		return MintedToken{}, errSubjectNotPermitted
	}
	token, err := s.exchangeToken(ctx, account, scopes, in.RequestedTTLSeconds)
	if err != nil {
		return MintedToken{}, err
	}
	details.ExpiresAt = token.ExpiresAt
	return MintedToken{
		Status: "minted", ConnectionID: connection.ID, GrantID: account.ID, Token: token.Access, TokenType: "Bearer",
		ExpiresAt: token.ExpiresAt, TTLSeconds: int(time.Until(token.ExpiresAt).Seconds()), Scope: token.Scopes,
	}, nil
}

// authorizeMint evaluates the request as a call of a destructive tool on the connection, since no policy applies to the token's later use.
func (s *Service) authorizeMint(ctx context.Context, actor access.Actor, snap *snapshot.Snapshot, connection *catalog.CompiledConnection, scopes []string) (*catalog.ProviderAccount, error) {
	tool, caller := connection.NewVirtualTool(policy.MintToolName, policy.RiskDestructive), snap.BuildCaller(actor)
	arguments := jsonapi.MustMarshal(map[string]string{"scope": strings.Join(scopes, " ")})
	d, account := snap.ApplyMandatoryChecks(snap.Engine.Decide(policy.Call{Tool: &tool.Tool, Caller: caller, Arguments: arguments}, time.Now()), tool, caller, nil)
	if _, err := connection.SelectAccount(actor.AgentID, actor.UserID); err != nil && apierror.From(err).Code == d.ReasonCode {
		return nil, err
	}
	if d.Effect != policy.Allow {
		return nil, apierror.New(apierror.KindForbidden, d.ReasonCode, "A token is minted only if the policies allow %s without approval. %s", policy.MintToolName, d.Explanation)
	}
	if len(d.Budgets) > 0 {
		return nil, apierror.New(apierror.KindForbidden, policy.ReasonBudgetAmount, "The budget %q matches %s, and cannot count what a minted token is used for.",
			d.Budgets[0].PolicyName, policy.MintToolName)
	}
	return account, pgx.BeginFunc(ctx, s.Pool, func(tx pgx.Tx) error {
		exhausted, err := rules.ConsumeRateLimits(ctx, tx, d.Limits)
		if exhausted == nil {
			return err
		}
		return errors.Join(err, apierror.New(apierror.KindRateLimited, policy.ReasonRateLimited, "%s", d.ApplyRateLimit(exhausted).Explanation).WithRetryAfter(exhausted.RetryAfter))
	})
}

// exchangeToken performs the token exchange. It rejects a result that equals the stored token, has additional scopes or exceeds the maximum TTL.
func (s *Service) exchangeToken(ctx context.Context, account *catalog.ProviderAccount, scopes []string, requestedSeconds int) (token provider.Token, err error) {
	tokens, err := s.getValidTokens(ctx, account)
	if err != nil {
		return token, err
	}
	config, err := s.applyConfiguredClient(tokens.ClientConfig, account.OAuth)
	if err != nil {
		return token, err
	}
	exchange := account.OAuth.Exchange
	if token, err = s.Provider.ExchangeToken(ctx, config, tokens.Token, exchange.Audience, scopes); err != nil {
		return token, err
	}
	seconds, limitName := cmp.Or(exchange.MaxTTLSeconds, defaultMaxTTLSeconds), "config.oauth.exchange.maxTtlSeconds"
	if requestedSeconds > 0 && requestedSeconds < seconds {
		seconds, limitName = requestedSeconds, "requestedTtlSeconds"
	}
	maxTTL := time.Duration(seconds) * time.Second
	switch {
	case token.Access == tokens.Token.Access || token.Access == tokens.Token.Refresh:
		err = newExchangeError("the stored token itself")
	case token.ExpiresAt.IsZero() || token.ExpiresAt.Sub(token.ObtainedAt) > maxTTL:
		err = newExchangeError("a token that may last longer than " + maxTTL.String() + " (" + limitName + ")")
	case provider.ValidateScopes("scope", token.Scopes, scopes) != nil:
		err = newExchangeError("a token with more scopes than were requested")
	}
	return token, err
}

func newExchangeError(description string) error {
	return apierror.New(apierror.KindUpstream, "oauth_exchange_unfit", "The token exchange returned %s", description)
}
