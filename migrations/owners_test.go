package migrations

import (
	"go/scanner"
	"go/token"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// tablesByOwner lists, for each package under internal, the tables that only it may write.
var tablesByOwner = map[string]string{
	"audit":                     "audit_events",
	"audit/chain":               "audit_chains audit_links",
	"auth/identity":             "agents companies group_members groups instance_settings memberships runs tokens users",
	"auth/signin":               "passwords sign_in_attempts sso_accounts",
	"configuration/authserver":  "authorization_codes signed_in_clients",
	"configuration/catalog":     "applications catalog_entries connection_grants connection_installs connections grant_delegations stdio_templates",
	"configuration/gateway":     "gateway_tokens gateways waiting_mcp_requests",
	"configuration/oauthclient": "oauth_states",
	"configuration/profiles":    "profile_bindings profile_entries profiles",
	"configuration/rules":       "budget_counters budget_reservations policies rate_counters shadow_counts",
	"configuration/secrets":     "secret_versions secrets",
	"execution/dataflow":        "held_labels received_addresses",
	"execution/delivery":        "agent_webhooks conversations deliveries",
	"execution/invocation":      "action_requests invocations mcp_request_events resource_subscriptions",
	"execution/notify":          "notification_channels notifications sent_alerts slack_listeners slack_messages",
	"execution/runtimes":        "runtime_commands runtime_slots runtime_workers",
	"execution/treasury":        "wallet_entries wallets",
	"management/reporting":      "call_stats call_stats_cursors",
	"management/smokelab":       "smoke_fixtures smoke_run_steps smoke_runs",
	"operations/retention":      "retention",
	"operations/rollback":       "database_identity",
	"platform/usage":            "usage_counters",
	"platform/vault":            "vault_keys",
}

// isPermittedForeignWrite reports whether writer may run statement on a table of another package.
func isPermittedForeignWrite(writer, statement, table string) bool {
	switch writer {
	case "audit": // increments config_version in the transaction that records a configuration change
		return statement == "UPDATE" && table == "companies"
	case "audit/chain": // deletes expired events together with their links
		return statement == "DELETE FROM" && table == "audit_events"
	case "execution/invocation": // inserts the tool.result delivery in the statement that completes the call
		return statement == "INSERT INTO" && table == "deliveries"
	case "operations/retention":
		return statement == "DELETE FROM"
	default:
		return writer == "testdb"
	}
}

var (
	writePattern       = regexp.MustCompile(`\b(INSERT INTO|UPDATE|DELETE FROM|TRUNCATE)\s+([a-z_]+)`)
	createTablePattern = regexp.MustCompile(`(?m)^(?:CREATE TABLE|ALTER TABLE (\w+) RENAME TO) (\w+)`)
)

func getOwnersByTable() map[string]string {
	owners := map[string]string{}
	for owner, tables := range tablesByOwner {
		for table := range strings.FieldsSeq(tables) {
			owners[table] = owner
		}
	}
	return owners
}

func TestEveryTableHasAnOwner(t *testing.T) {
	fileNames, err := fs.Glob(migrationFiles, "*.sql")
	require.NoError(t, err)
	var tables, ownedTables []string
	for _, fileName := range fileNames {
		sql, err := migrationFiles.ReadFile(fileName)
		require.NoError(t, err)
		for _, match := range createTablePattern.FindAllStringSubmatch(string(sql), -1) {
			tables = append(slices.DeleteFunc(tables, func(table string) bool { return table == match[1] }), match[2])
		}
	}
	for table := range getOwnersByTable() {
		ownedTables = append(ownedTables, table)
	}
	assert.ElementsMatch(t, tables, ownedTables)
}

func TestOnlyTheOwnerWritesATable(t *testing.T) {
	owners, repository := getOwnersByTable(), os.DirFS("..")
	var writeCount int
	var violations []string
	for _, root := range []string{"activities", "api", "cmd", "connectors", "internal", "worker", "workflows"} {
		require.NoError(t, fs.WalkDir(repository, root, func(filePath string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(filePath, ".go") || strings.HasSuffix(filePath, "_test.go") {
				return err
			}
			source, err := fs.ReadFile(repository, filePath)
			writer := strings.TrimPrefix(path.Dir(filePath), "internal/")
			for _, match := range writePattern.FindAllStringSubmatch(joinStringLiterals(source), -1) {
				statement, table := match[1], match[2]
				if owner, isLedgerTable := owners[table]; isLedgerTable {
					writeCount++
					if writer != owner && !isPermittedForeignWrite(writer, statement, table) {
						violations = append(violations, filePath+": "+statement+" "+table+" belongs in "+owner)
					}
				}
			}
			return err
		}))
	}
	assert.Greater(t, writeCount, len(owners), "the scan found too few SQL writes")
	assert.Empty(t, strings.Join(violations, "\n"))
}

func joinStringLiterals(source []byte) string {
	var sourceScanner scanner.Scanner
	sourceScanner.Init(token.NewFileSet().AddFile("", -1, len(source)), source, nil, 0)
	var literals strings.Builder
	for {
		switch _, kind, literal := sourceScanner.Scan(); kind {
		case token.EOF:
			return literals.String()
		case token.STRING:
			literals.WriteString(literal)
		}
	}
}
