// Package sandboxedrun starts, renews and finishes the runs of `toolgate run`.
package sandboxedrun

import (
	"context"
	"os"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/sandbox"
)

// TokenLifetime is how long a run's tokens stay valid after Start or Renew.
const TokenLifetime = 15 * time.Minute

// Service manages sandboxed runs.
type Service struct {
	Pool       db.Store
	Agents     *identity.Agents
	Snapshots  *snapshot.Cache
	Protection sandbox.Protection // of this process
}

// NewSandboxedRun is the input of Start.
type NewSandboxedRun struct {
	AgentName   string `json:"agentName" validate:"oneof=claude-code codex gemini-cli command"`
	GatewayName string `json:"gatewayName" validate:"max=160"`
}

// SandboxedRun is a new run with its tokens, which cannot be retrieved later.
type SandboxedRun struct {
	RunID     ids.UUID  `json:"runId"`
	Token     string    `json:"token"`
	ExpiresAt time.Time `json:"expiresAt"`
	// GatewayPath and GatewayToken are empty unless the gateway exists and the user may use it.
	GatewayPath  string         `json:"gatewayPath"`
	GatewayToken string         `json:"gatewayToken"`
	Protection   HostProtection `json:"protection"`
}

// HostProtection lists the resources of the instance that the agent's sandbox must exclude. The paths apply only on the host Hostname.
type HostProtection struct {
	Hostname     string            `json:"hostname"`
	SecretPaths  []string          `json:"secretPaths"`
	ProgramPaths []string          `json:"programPaths"`
	Services     []sandbox.Service `json:"services"`
}

// Start creates a run that acts for the calling user. Its tokens have none of that user's permissions.
func (s *Service) Start(ctx context.Context, actor access.Actor, in NewSandboxedRun) (run SandboxedRun, err error) {
	snap, err := s.Snapshots.Get(ctx, actor)
	if err != nil {
		return run, err
	}
	hostname, _ := os.Hostname() // a client on this host gets the same result
	run.Protection = HostProtection{hostname, s.Protection.SecretPaths, s.Protection.ProgramPaths, s.Protection.Services}
	run.ExpiresAt = time.Now().Add(TokenLifetime)
	err = db.RunInTx(ctx, s.Pool, func(tx pgx.Tx) error {
		started, err := startRun(ctx, s.Agents.WithTx(tx), actor, in.AgentName)
		if err != nil {
			return err
		}
		run.RunID, run.Token = started.ID, started.Token
		if subject, found := selectGatewaySubject(snap, actor, in.GatewayName); found {
			subject.RunID = run.RunID
			key, err := identity.MintRunGatewayToken(ctx, tx, subject, in.AgentName, run.ExpiresAt)
			if err != nil {
				return err
			}
			run.GatewayPath, run.GatewayToken = gateway.FormatPathByID(subject.GatewayID), key.Token
		}
		_, err = identity.SetRunTokenExpiry(ctx, tx, actor, run.RunID, run.ExpiresAt)
		return err
	})
	return run, err
}

func startRun(ctx context.Context, agents *identity.Agents, actor access.Actor, agentName string) (identity.StartedRun, error) {
	agent, err := agents.EnsureSandboxedAgent(ctx, actor, agentName)
	if err != nil {
		return identity.StartedRun{}, err
	}
	if slices.Contains([]string{"paused", "terminated", "pending_approval"}, agent.Status) {
		return identity.StartedRun{}, apierror.Conflict("agent_inactive", "The agent %s has the status %s. An admin can activate it", agent.Name, agent.Status)
	}
	request := identity.NewRun{ByID: jsonapi.ByID{ID: agent.ID}}
	if actor.Role != "" { // an instance admin need not be a member
		request.ResponsibleUserID = actor.UserID
	}
	return agents.StartRun(ctx, actor, request)
}

// selectGatewaySubject returns the actor for a token of the gateway name, with the access that actor could get by signing in or by minting a shared token.
func selectGatewaySubject(snap *snapshot.Snapshot, actor access.Actor, name string) (subject access.Actor, found bool) {
	for _, g := range snap.Gateways {
		subject = access.Actor{Kind: access.GatewayToken, CompanyID: actor.CompanyID, GatewayID: g.ID, CreatorID: actor.UserID}
		switch {
		case g.Name != name:
		case g.CheckSignIn(actor.UserID) == nil:
			subject.UserID = actor.UserID
			return subject, true
		case actor.HasPermission(access.ToolsAdmin) && g.CheckToken("", "") == nil:
			return subject, true
		}
	}
	return access.Actor{}, false
}

// RunRenewal is the result of Renew.
type RunRenewal struct {
	ExpiresAt time.Time `json:"expiresAt"`
}

// Renew extends the tokens of a run that the calling user started, even if they have expired. A finished run's tokens stay invalid.
func (s *Service) Renew(ctx context.Context, actor access.Actor, in jsonapi.ByID) (RunRenewal, error) {
	renewal := RunRenewal{time.Now().Add(TokenLifetime)}
	_, err := identity.SetRunTokenExpiry(ctx, s.Pool, actor, in.ID, renewal.ExpiresAt)
	return renewal, err
}

// Finish finishes a run that the calling user started. It revokes the run's tokens, so that a call that awaits approval can no longer run.
func (s *Service) Finish(ctx context.Context, actor access.Actor, in identity.RunCompletion) (run identity.Run, err error) {
	err = db.RunInTx(ctx, s.Pool, func(tx pgx.Tx) error {
		tokenIDs, err := identity.SetRunTokenExpiry(ctx, tx, actor, in.ID, time.Now())
		if err != nil {
			return err
		}
		for _, id := range tokenIDs {
			if _, err := identity.RevokeToken(ctx, tx, id); err != nil {
				return err
			}
		}
		run, err = s.Agents.WithTx(tx).FinishRun(ctx, actor, in)
		return err
	})
	return run, err
}
