// Package fill inserts synthetic history into a ledger, for benchmarks.
package fill

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/audit/callcontent"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
	"toolgate/internal/platform/vault"
)

const (
	historyDuration   = 30*24*time.Hour - time.Hour // one hour less than the audit feed's longest window
	eventsPerCopy     = 20_000
	sampleText        = "Returns the records that match, with their owners, their states and the times at which they last changed."
	sampleDigest      = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"
	invocationColumns = `id, company_id, entry_point, token_kind, token_id, agent_id, user_id, entry_id, connection_id, application_id, tool_name, scope,
		upstream_tool_name, risk_level, arguments_hash, arguments_summary, timeout_ms, dedup_key, has_idempotency_key, dedup_active, provider_key,
		status, due_at, decision, identity_owner_id, result_summary, error_code, deliver, created_at, ended_at`
)

// eventTemplate describes one audit event of a call.
type eventTemplate struct {
	action     string
	outcome    audit.Outcome
	reasonCode string
}

// callScenario is one possible result of a call, with its audit events.
type callScenario struct {
	cumulativeShare  float64 // the probability of this scenario or an earlier one in callScenarios
	status, decision string
	events           []eventTemplate
}

var (
	allowedEvent           = eventTemplate{"call_allowed", audit.Allowed, "allow_profile"}
	completedEvent         = eventTemplate{"call_completed", audit.Allowed, "tool_completed"}
	approvalRequestedEvent = eventTemplate{"approval_requested", audit.ApprovalRequested, "requires_approval_policy"}
	callScenarios          = []callScenario{
		{0.0001, "succeeded", "allow", []eventTemplate{{"call_deferred", audit.Waiting, "runtime_capacity_unavailable"}, allowedEvent, completedEvent}},
		{0.001, "succeeded", "allow", []eventTemplate{{"call_allowed", audit.Allowed, "allow_trust_rule"}, completedEvent}},
		{0.005, "rate_limited", "rate_limited", []eventTemplate{{"call_denied", audit.Blocked, "rate_limited"}}},
		{0.015, "succeeded", "require_approval", []eventTemplate{approvalRequestedEvent, {"approval_granted", audit.Unknown, ""}, completedEvent}},
		{0.035, "failed", "allow", []eventTemplate{allowedEvent, {"call_failed", audit.Failed, "tool_timeout"}}},
		{0.075, "denied", "deny", []eventTemplate{{"call_denied", audit.Blocked, "deny_policy_block"}}},
		{1, "succeeded", "allow", []eventTemplate{allowedEvent, completedEvent}},
	}
	sampleSummary = &redact.Summary{Summary: `{"query":"` + sampleText + `"}`, SHA256: sampleDigest, SizeBytes: len(sampleText) + 12}
)

type eventDetails struct {
	InvocationID     string          `json:"invocationId"`
	Tool             string          `json:"tool"`
	Decision         string          `json:"decision"`
	ReasonCode       string          `json:"reasonCode"`
	RiskLevel        string          `json:"riskLevel"`
	ArgumentsSummary *redact.Summary `json:"argumentsSummary"`
}

// historyGenerator generates the rows of calls. They are deterministic except for their IDs.
type historyGenerator struct {
	*entities
	random                        *rand.Rand
	agent, connection, tool, user *rand.Zipf
	events, invocations           [][]any
}

// InsertAuditEvents inserts count audit events over the last 30 days, and their invocations.
//
// It adds agents named "Agent 000" to "Agent 099", and connections with the keys service-00 to service-49, each with
// 200 tools. Low numbers have the most calls. Agent 000 never calls service-00, which is the worst case for the feed's filters,
// and calls to service-02 run under personal identities.
func InsertAuditEvents(ctx context.Context, pool *pgxpool.Pool, companyID ids.UUID, count int) error {
	inserted, err := insertEntities(ctx, pool, companyID)
	if err != nil {
		return err
	}
	random := rand.New(rand.NewPCG(1, 2))
	newZipf := func(count uint64) *rand.Zipf { return rand.NewZipf(random, 1.1, 1, count-1) }
	h := historyGenerator{entities: inserted, random: random, agent: newZipf(agentCount), connection: newZipf(connectionCount), tool: newZipf(toolsPerConnection), user: newZipf(userCount)}
	start, interval := time.Now().Add(-historyDuration), historyDuration/time.Duration(max(count, 1))
	for insertedCount := 0; insertedCount < count; insertedCount += len(h.events) {
		h.events, h.invocations = nil, nil
		size := min(eventsPerCopy, count-insertedCount)
		for len(h.events) < size {
			h.addCall(start.Add(interval * time.Duration(insertedCount+len(h.events))))
		}
		h.events = h.events[:size]
		if err := copyRows(ctx, pool, "invocations", invocationColumns, h.invocations); err != nil {
			return err
		}
		if err := copyRows(ctx, pool, "audit_events", audit.Columns+", seq", h.events); err != nil {
			return err
		}
	}
	_, err = pool.Exec(ctx, `VACUUM ANALYZE audit_events, invocations, catalog_entries`) // autovacuum would have run during 30 days of real traffic
	return err
}

func (h *historyGenerator) addCall(createdAt time.Time) {
	agent, connection, tool := h.agent.Uint64(), int(h.connection.Uint64()), int(h.tool.Uint64())
	if agent == 0 && connection == 0 {
		connection = 1
	}
	actor := access.Actor{Kind: access.AgentKey, CompanyID: h.companyID, AgentID: h.agents[agent], TokenID: h.tokens[agent]}
	var ownerID ids.UUID
	if connection == 2 || h.random.IntN(4) == 0 {
		actor.UserID = h.users[h.user.Uint64()]
	}
	if connection == 2 {
		ownerID = actor.UserID
	}
	scenario, sample := callScenarios[0], h.random.Float64()
	for i := 1; sample >= scenario.cumulativeShare; i++ {
		scenario = callScenarios[i]
	}
	id, scope, risk := ids.NewInvocation(), formatConnectionKey(connection)+"."+formatToolName(tool), risks[tool%len(risks)]
	for i, s := range scenario.events {
		event := audit.Event{
			Action: "tool_gateway." + s.action, Outcome: s.outcome, ReasonCode: s.reasonCode, EntityType: audit.EntityInvocation, EntityID: id,
			ApplicationID: h.applications[connection], ConnectionID: h.connections[connection], ToolName: scope, OwnerID: ownerID,
			Details: eventDetails{id, scope, scenario.decision, s.reasonCode, risk, sampleSummary},
		}
		h.events = append(h.events, append(event.BuildRow(ids.New(), actor), audit.GetMinSeq(createdAt)+int64(i)))
	}
	errorCode := ""
	if scenario.status != "succeeded" {
		errorCode = scenario.events[len(scenario.events)-1].reasonCode
	}
	decision := jsonapi.MustMarshal(map[string]string{"decision": scenario.decision, "reasonCode": scenario.events[0].reasonCode})
	h.invocations = append(h.invocations, []any{
		id, h.companyID, "hook", string(actor.Kind), actor.TokenID, actor.AgentID, actor.UserID, h.entries[connection][tool],
		h.connections[connection], h.applications[connection], scope, scope, formatToolName(tool), risk, sampleDigest, sampleSummary, 60_000, id, false, false, id,
		scenario.status, createdAt, []byte(decision), ownerID, sampleSummary, errorCode, false, createdAt, createdAt,
	})
}

func copyRows(ctx context.Context, pool *pgxpool.Pool, table, columns string, rows [][]any) error {
	_, err := pool.CopyFrom(ctx, pgx.Identifier{table}, strings.Fields(strings.ReplaceAll(columns, ",", " ")), pgx.CopyFromRows(rows))
	return err
}

// InsertPendingApprovals inserts count copies of the pending call invocationID, each with arguments.
// They have no workflows, which are needed only when a request is decided or expires.
func InsertPendingApprovals(ctx context.Context, pool *pgxpool.Pool, keys *vault.Keys, invocationID, arguments string, count int) error {
	invocationIDs, sealed, sealedSummaries := make([]string, count), make([][]byte, count), make([][]byte, count)
	content := callcontent.Content{ArgumentsSummary: new(redact.Summarize([]byte(arguments), sampleDigest))}
	for i := range invocationIDs {
		invocationIDs[i] = ids.NewInvocation()
		sealed[i] = keys.Seal(invocationIDs[i]+"/arguments", []byte(arguments))
		sealedSummaries[i] = content.Seal(keys, invocationIDs[i], callcontent.ArgumentsColumn)
	}
	if _, err := pool.Exec(ctx, `
		WITH copies AS (SELECT * FROM unnest($2::text[], $3::uuid[], $4::bytea[], $5::bytea[])
			AS copy (id, action_request_id, sealed_arguments, sealed_arguments_summary)),
		calls AS (
			INSERT INTO invocations SELECT made.* FROM invocations original, copies,
				jsonb_populate_record(original, to_jsonb(copies) || jsonb_build_object('dedup_key', copies.id)) made WHERE original.id = $1
		)
		INSERT INTO action_requests SELECT made.* FROM action_requests original, copies,
			jsonb_populate_record(original, jsonb_build_object('id', copies.action_request_id, 'invocation_id', copies.id)) made
		WHERE original.invocation_id = $1`, invocationID, invocationIDs, newIDs(count), sealed, sealedSummaries); err != nil {
		return err
	}
	_, err := pool.Exec(ctx, `VACUUM ANALYZE action_requests, invocations`)
	return err
}

const (
	agentCount         = 100
	userCount          = 20
	connectionCount    = 50
	toolsPerConnection = 200
)

var (
	verbs = []string{"get", "list", "search", "create", "update", "send", "export", "delete"}
	risks = []string{"read", "read", "read", "write", "write", "write", "write", "destructive"}
	nouns = []string{"issue", "page", "invoice", "message", "contact", "file", "order"}
)

// entities holds the IDs that the events reference. In each slice, index 0 has the most events.
type entities struct {
	companyID                 ids.UUID
	agents, users, tokens     []ids.UUID
	applications, connections []ids.UUID
	entries                   [connectionCount][]ids.UUID
}

func formatConnectionKey(connection int) string { return fmt.Sprintf("service-%02d", connection) }

func formatToolName(tool int) string {
	return fmt.Sprintf("%s_%s_%03d", verbs[tool%len(verbs)], nouns[tool%len(nouns)], tool)
}

func newIDs(count int) []ids.UUID {
	generated := make([]ids.UUID, count)
	for i := range generated {
		generated[i] = ids.New()
	}
	return generated
}

// insertEntities inserts the agents, users and catalog. The connections are disabled, so that no health check runs.
func insertEntities(ctx context.Context, pool *pgxpool.Pool, companyID ids.UUID) (*entities, error) {
	inserted := &entities{
		companyID: companyID, agents: newIDs(agentCount), tokens: newIDs(agentCount), users: newIDs(userCount),
		applications: newIDs(connectionCount), connections: newIDs(connectionCount),
	}
	batch := &pgx.Batch{}
	for i, id := range inserted.agents {
		batch.Queue(`INSERT INTO agents (id, company_id, name, role, status) VALUES ($1, $2, $3, 'general', 'active')`, id, companyID, fmt.Sprintf("Agent %03d", i))
	}
	for i, id := range inserted.users {
		batch.Queue(`INSERT INTO users (id, name) VALUES ($1, $2)`, id, fmt.Sprintf("Member %02d", i))
	}
	for i, id := range inserted.connections {
		key, name := formatConnectionKey(i), fmt.Sprintf("Service %02d", i)
		batch.Queue(`INSERT INTO applications (id, company_id, application_key, name, type, status) VALUES ($1, $2, $3, $4, 'mcp_http', 'active')`,
			inserted.applications[i], companyID, key, name)
		batch.Queue(`INSERT INTO connections (id, company_id, application_id, key, name, transport, status, enabled)
			VALUES ($1, $2, $3, $4, $5, 'remote_http', 'disabled', false)`, id, companyID, inserted.applications[i], key, name+" production")
		inserted.entries[i] = newIDs(toolsPerConnection)
		for tool, entryID := range inserted.entries[i] {
			definition := fmt.Sprintf(`{"name":%q,"description":%q,"inputSchema":{"type":"object"}}`, formatToolName(tool), sampleText)
			batch.Queue(`INSERT INTO catalog_entries (id, company_id, application_id, connection_id, name, gateway_name, bare_name, status,
				definition, version_hash, upstream_version_hash, schema_hash, risk_level) VALUES ($1, $2, $3, $4, $5, $6, $5, 'active', $7, $8, $8, $8, $9)`,
				entryID, companyID, inserted.applications[i], id, formatToolName(tool), key+"__"+formatToolName(tool), []byte(definition), sampleDigest, risks[tool%len(risks)])
		}
	}
	batch.Queue(`UPDATE companies SET config_version = config_version + 1 WHERE id = $1`, companyID)
	return inserted, db.SendBatch(ctx, pool, batch)
}
