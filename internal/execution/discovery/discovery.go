// Package discovery lists and searches the tools that a caller may use, for every entry point.
package discovery

import (
	"context"
	"runtime"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

const approvalNotice = "A user may have to approve this call before it runs."

// longDescriptionBytes is the length above which approvalNotice comes first, because clients truncate descriptions: Claude Code at 2 KB.
const longDescriptionBytes = 900

var errBusy = apierror.New(apierror.KindUnavailable, "tool_discovery_busy", "Tool discovery is busy. Retry shortly.").WithRetryAfter(time.Second)

// Tool is a catalog tool that is visible to one caller.
type Tool struct {
	*catalog.Tool
	MayRequireApproval bool // at least one possible call would require approval
}

// FormatDescription returns the tool's description, with approvalNotice if a call may require approval.
func (t Tool) FormatDescription() string {
	switch {
	case !t.MayRequireApproval:
		return t.Description
	case t.Description == "":
		return approvalNotice
	case len(t.Description) > longDescriptionBytes:
		return approvalNotice + "\n\n" + t.Description
	default:
		return t.Description + "\n\n" + approvalNotice
	}
}

// ListVisible returns the tools for which at least one call could be allowed or require approval, ordered by GatewayName.
// It includes a tool whose connection only lacks an authorization, because the error of a call explains how to authorize it.
func ListVisible(snap *snapshot.Snapshot, caller policy.Caller, now time.Time) []Tool {
	return FilterVisible(snap.Catalog.Tools, snap, caller, now)
}

// ListVisibleByKind is ListVisible for the prompts, the instructions or the resources entries.
func ListVisibleByKind(kind connectors.EntryKind, snap *snapshot.Snapshot, caller policy.Caller, now time.Time) []Tool {
	return FilterVisible(snap.Catalog.ListByKind(kind), snap, caller, now)
}

// OmitAppOnlyTools returns tools without those that only an MCP App's view may call. It does not modify tools.
func OmitAppOnlyTools(tools []Tool) []Tool {
	isAppOnly := func(t Tool) bool { return t.App.IsHiddenFromModel }
	if !slices.ContainsFunc(tools, isAppOnly) {
		return tools
	}
	return slices.DeleteFunc(slices.Clone(tools), isAppOnly)
}

// FilterVisible is ListVisible restricted to candidates.
func FilterVisible(candidates []*catalog.Tool, snap *snapshot.Snapshot, caller policy.Caller, now time.Time) []Tool {
	if snap.IsCallerInactive(caller) {
		return nil
	}
	var tools []Tool
	getVisibility := snap.Engine.NewVisibilityFunc(caller, now)
	isForbidden := map[*catalog.CompiledConnection]bool{}
	for _, tool := range candidates {
		visibility := getVisibility(&tool.Tool)
		if visibility == policy.Hidden {
			continue
		}
		if _, isCached := isForbidden[tool.Connection]; !isCached {
			isForbidden[tool.Connection] = isConnectionForbidden(tool.Connection, caller)
		}
		if !isForbidden[tool.Connection] {
			tools = append(tools, Tool{Tool: tool, MayRequireApproval: visibility == policy.MayRequireApproval})
		}
	}
	return tools
}

func isConnectionForbidden(connection *catalog.CompiledConnection, caller policy.Caller) bool {
	if connection.Kind.ChargesCoins || connection.Kind.RunsInClient {
		return true // each of these tools is accepted at one other entry point only
	}
	_, err := connection.SelectAccount(caller.AgentID, caller.UserID)
	return err != nil && apierror.From(err).Kind == apierror.KindForbidden
}

// Service lists tools. The cost of a listing grows with the catalog, so concurrency is limited to leave CPU time for calls.
type Service struct {
	pool      *pgxpool.Pool
	snapshots *snapshot.Cache
	admitted  *semaphore.Weighted // listings that are running or queued
	running   *semaphore.Weighted // listings that are evaluating policies, at most one per processor
}

// NewService returns a Service that rejects a listing while maxListings others are running or queued.
func NewService(pool *pgxpool.Pool, snapshots *snapshot.Cache, maxListings int) *Service {
	return &Service{pool: pool, snapshots: snapshots, admitted: semaphore.NewWeighted(int64(maxListings)), running: semaphore.NewWeighted(int64(runtime.GOMAXPROCS(0)))}
}

type auditDetails struct {
	GatewayID        ids.UUID `json:"gatewayId,omitzero"`
	VisibleToolCount int      `json:"visibleToolCount"`
}

// List returns the tools that are visible to an agent, a session or a gateway token, and audits the listing. It returns errBusy if the queue is full.
func (s *Service) List(ctx context.Context, actor access.Actor) ([]Tool, error) {
	if !s.admitted.TryAcquire(1) {
		return nil, errBusy
	}
	defer s.admitted.Release(1)
	snap, err := s.snapshots.Get(ctx, actor)
	if err != nil {
		return nil, err
	}
	tools, err := s.listWithPermit(ctx, snap, actor)
	if err != nil {
		return nil, err
	}
	event := audit.Event{
		Action: "tool_gateway.discovery", ReasonCode: "discovery_filtered", EntityType: "tool_session", EntityID: string(actor.TokenID),
		Details: auditDetails{GatewayID: actor.GatewayID, VisibleToolCount: len(tools)},
	}
	if actor.GatewayID != "" {
		event.ReasonCode, event.EntityType, event.EntityID = "named_gateway_discovery_filtered", "tool_mcp_gateway", string(actor.GatewayID)
	} else if actor.IsAgent() {
		event.EntityType, event.EntityID = "agent", string(actor.AgentID)
	}
	_, err = audit.RecordEvent(ctx, s.pool, actor, event)
	return tools, err
}

func (s *Service) listWithPermit(ctx context.Context, snap *snapshot.Snapshot, actor access.Actor) ([]Tool, error) {
	if err := s.running.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer s.running.Release(1)
	return ListVisible(snap, snap.BuildCaller(actor), time.Now()), nil
}
