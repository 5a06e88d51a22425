package apps

import (
	"cmp"
	"context"

	"toolgate/internal/access"
	"toolgate/internal/configuration/oauthclient/provider"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

// oauthEvidence is the reason that detection chose OAuth for a request that names no authentication method.
type oauthEvidence int

const (
	noEvidence        oauthEvidence = iota // the request chose the method
	bareChallenge                          // HTTP 401 without any OAuth metadata, as in MCP 2025-03-26
	declaredChallenge                      // HTTP 401 with OAuth metadata
	metadataOnly                           // the server lists its tools without a token, and publishes OAuth metadata
)

func (in ConnectRequest) namesAuthMethod() bool {
	return in.MethodKey != "" || cmp.Or(in.AuthMode, "auto") != "auto"
}

// planMCPServer plans an MCP server. It selects OAuth for one that declares OAuth, unless the request has a credential or names a method.
func (s *Service) planMCPServer(ctx context.Context, actor access.Actor, in ConnectRequest) (connectionPlan, error) {
	in.GalleryKey = "mcp"
	plan, err := s.planConnection(ctx, actor, in, nil)
	isAnonymous := plan.AuthKind != authOAuth && len(plan.CredentialRefs) == 0
	if err == nil && isAnonymous && !in.namesAuthMethod() && s.OAuth.Provider.PublishesResourceMetadata(ctx, cmp.Or(jsonapi.GetString(in.ConfigValues["url"]), in.Link)) {
		return s.planInferredOAuth(ctx, actor, in, metadataOnly)
	}
	return plan, err
}

// planInferredOAuth plans in.Link as an MCP server that uses OAuth.
func (s *Service) planInferredOAuth(ctx context.Context, actor access.Actor, in ConnectRequest, evidence oauthEvidence) (connectionPlan, error) {
	in.GalleryKey, in.AuthMode = "mcp", authOAuth
	plan, err := s.planConnection(ctx, actor, in, nil)
	plan.oauthEvidence = evidence
	return plan, err
}

// planChallengedServer plans an MCP server that returned HTTP 401 for a request without a credential.
func (s *Service) planChallengedServer(ctx context.Context, actor access.Actor, in ConnectRequest) (connectionPlan, error) {
	target, err := s.OAuth.Provider.Discover(ctx, provider.Settings{MCPURL: in.Link})
	switch {
	case err != nil && target.IsDeclared:
		return connectionPlan{}, declaredChallenge.explainError(err)
	case err != nil:
		return connectionPlan{}, bareChallenge.explainError(err)
	case target.IsDeclared:
		return s.planInferredOAuth(ctx, actor, in, declaredChallenge)
	}
	return s.planInferredOAuth(ctx, actor, in, bareChallenge)
}

// explainError adds the alternative to OAuth to err, an error of discovery or client registration.
func (e oauthEvidence) explainError(err error) error {
	apiErr := apierror.From(err)
	if e == noEvidence || apiErr == nil || apiErr.Kind != apierror.KindUpstream && apiErr.Kind != apierror.KindUnprocessable {
		return err
	}
	explained := *apiErr
	switch {
	case e == bareChallenge && apiErr.Kind == apierror.KindUpstream:
		return newCredentialRequiredError(". OAuth authorization failed: " + apiErr.Message)
	case e == metadataOnly:
		explained.Message = "The server lists its tools without a token, but declares OAuth. " + explained.Message +
			". To connect without signing in, set authMode to none (toolgate connect --auth none)"
	default:
		explained.Message += ". If the server also accepts a key, you can pass that instead"
	}
	return &explained
}
