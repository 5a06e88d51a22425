package alerts

import (
	"context"
	"log/slog"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/connectors/mcphttp"
	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/profiles"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/execution/notify"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/diskspace"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

// fixture is a Service on its own database, with one company.
type fixture struct {
	*Service
	t       *testing.T
	catalog catalog.Services
	owner   access.Actor
}

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	pool := testdb.NewPool(t)
	keys := testdb.OpenKeys(t, pool)
	kinds := connectors.NewRegistry(mcphttp.NewKind(egress.NewClient(egress.Rules{}), limits.NewDefault()))
	f := &fixture{t: t, owner: testdb.CreateCompany(t, pool), catalog: catalog.New(catalog.Config{Pool: pool, Keys: keys, Limits: limits.NewDefault(), Kinds: kinds})}
	f.Service = &Service{
		Pool: pool, Snapshots: &snapshot.Cache{Pool: pool, Loader: f.catalog.Loader},
		Notifier: &notify.Service{Pool: pool, Keys: keys, Signaler: f, Log: slog.New(slog.DiscardHandler)},
	}
	return f
}

func (*fixture) SignalChannel(context.Context, ids.UUID) error { return nil }

func (f *fixture) execSQL(sql string, args ...any) {
	_, err := f.Pool.Exec(f.t.Context(), sql, args...)
	require.NoError(f.t, err)
}

// createFailingConnection stores a connection with a failed health check. Nothing connects to its URL.
func (f *fixture) createFailingConnection(owner access.Actor, name string) ids.UUID {
	connection, err := f.catalog.Connections.Create(f.t.Context(), owner, catalog.NewConnection{Transport: "remote_http", ConnectionFields: catalog.ConnectionFields{
		Name: name, Status: "active", Enabled: true, AuthKind: "none", CredentialPolicy: "shared", Config: []byte(`{"url":"https://upstream.invalid/mcp"}`),
	}})
	require.NoError(f.t, err)
	f.execSQL(`UPDATE connections SET health_status = 'error', health_message = 'HTTP 500' WHERE id = $1`, connection.ID)
	return connection.ID
}

// createTokens creates a gateway with one token per name. lifetimes maps a name to the token's age and remaining lifetime, as SQL intervals.
func (f *fixture) createTokens(lifetimes map[string][2]string) {
	request := profiles.Spec{Fields: profiles.Fields{ProfileKey: "tools", Name: "Tools"}}
	request.SetDefaults()
	profile, err := (&profiles.Service{Pool: f.Pool, Snapshots: f.Snapshots}).Create(f.t.Context(), f.owner, request)
	require.NoError(f.t, err)
	var fields gateway.Fields
	fields.SetDefaults()
	fields.Name, fields.ProfileID = "Editors", profile.ID
	gateways := &gateway.Service{Pool: f.Pool}
	created, err := gateways.Create(f.t.Context(), f.owner, fields)
	require.NoError(f.t, err)
	for name, lifetime := range lifetimes {
		token := gateway.NewToken{GatewayID: created.ID}
		token.SetDefaults()
		token.Name, token.ClientLabel, token.OwnerNote = name, "client", "owner"
		_, err := gateways.CreateToken(f.t.Context(), f.owner, token)
		require.NoError(f.t, err)
		f.execSQL(`UPDATE tokens SET created_at = now() - $2::text::interval, expires_at = now() + $3::text::interval WHERE name = $1`, name, lifetime[0], lifetime[1])
	}
}

func (f *fixture) getReport(actor access.Actor) Report {
	report, err := f.GetReport(f.t.Context(), testdb.RefreshActor(f.t, f.Pool, actor), jsonapi.None{})
	require.NoError(f.t, err)
	return report
}

func (f *fixture) listTokenNames(actor access.Actor) (names []string) {
	for _, token := range f.getReport(actor).ExpiringTokens {
		names = append(names, token.Name)
	}
	return names
}

func TestGetReportListsOnlyEnabledConnectionsOfTheCompany(t *testing.T) {
	f := newFixture(t)
	failingID := f.createFailingConnection(f.owner, "Failing")
	f.execSQL(`UPDATE connections SET enabled = false WHERE id = $1`, f.createFailingConnection(f.owner, "Disabled"))
	f.createFailingConnection(testdb.CreateCompany(t, f.Pool), "Other company")

	report := f.getReport(f.owner)
	require.Len(t, report.Apps, 1)
	assert.Equal(t, failingID, report.Apps[0].Connection.ID)
	assert.Equal(t, []Reason{Health}, report.Apps[0].Reasons)
	assert.Equal(t, summariesByReason[Health]+": HTTP 500", report.Apps[0].Alerts[0].Message)
	assert.Equal(t, Totals{Connections: 1, Health: 1}, report.Totals)

	f.execSQL(`UPDATE instance_settings SET enable_apps = false`)
	_, err := f.GetReport(t.Context(), f.owner, jsonapi.None{})
	assert.True(t, apierror.IsNotFound(err))
}

func TestGetReportListsTokensNearExpiryToAdminsAndOwners(t *testing.T) {
	f := newFixture(t)
	f.createTokens(map[string][2]string{
		"shared": {"90 days", "6 days"}, "personal": {"90 days", "1 day"}, "revoked": {"90 days", "1 day"}, "expired": {"90 days", "-1 day"},
		"over 7 days left": {"90 days", "8 days"}, "half of lifetime left": {"1 day", "1 day"},
	})
	operator := testdb.CreateMember(t, f.Pool, f.owner.CompanyID, access.Operator)
	f.execSQL(`UPDATE tokens SET user_id = $1 WHERE name = 'personal'`, operator.UserID)
	f.execSQL(`UPDATE tokens SET revoked_at = now() WHERE name = 'revoked'`)

	assert.Equal(t, []string{"personal", "shared"}, f.listTokenNames(f.owner))
	assert.Equal(t, []string{"personal"}, f.listTokenNames(operator))
}

func TestIsVisibleToHidesPersonalAlertsFromOtherMembers(t *testing.T) {
	f := newFixture(t)
	identityOwner, other := testdb.CreateMember(t, f.Pool, f.owner.CompanyID, access.Operator), testdb.CreateMember(t, f.Pool, f.owner.CompanyID, access.Operator)
	manager := other
	manager.Permissions = []access.Permission{access.ManageConnections}
	for reason, isVisibleToManager := range map[Reason]bool{Reauthorization: true, PendingApprovals: false, UnknownOutcomes: false, InternalErrors: false} {
		alert := Alert{Reason: reason, OwnerUserID: identityOwner.UserID}
		assert.True(t, alert.IsVisibleTo(identityOwner), reason)
		assert.True(t, alert.IsVisibleTo(f.owner), reason)
		assert.False(t, alert.IsVisibleTo(other), reason)
		assert.Equal(t, isVisibleToManager, alert.IsVisibleTo(manager), reason)
	}
}

func TestEnqueueNotificationsSendsEachAlertOnceWithoutPersonalDetails(t *testing.T) {
	f := newFixture(t)
	channel := notify.NewChannel{Kind: "webhook", URL: "https://receiver.invalid/"}
	channel.SetDefaults()
	channel.Name = "Operations"
	_, err := f.Notifier.CreateChannel(t.Context(), f.owner, channel)
	require.NoError(t, err)
	f.createFailingConnection(f.owner, "Failing")
	f.createFailingConnection(testdb.CreateCompany(t, f.Pool), "Other company")
	f.createTokens(map[string][2]string{"shared": {"90 days", "1 day"}, "private-laptop": {"90 days", "1 day"}})
	f.execSQL(`UPDATE tokens SET user_id = $1 WHERE name = 'private-laptop'`, f.owner.UserID)
	f.Disk, err = diskspace.NewMonitor("", 0, f.Notifier.Log)
	require.NoError(t, err)
	f.Disk.ObserveError(&pgconn.PgError{Code: "53100"}) // disk_full

	require.NoError(t, f.EnqueueNotifications(t.Context()))
	require.NoError(t, f.EnqueueNotifications(t.Context()))
	events, err := db.QueryValues[notify.Event](t.Context(), f.Pool, `SELECT event FROM notifications`)
	require.NoError(t, err)
	var reasons []Reason
	for _, event := range events {
		reasons = append(reasons, Reason(event.Alert.Reason))
	}
	assert.ElementsMatch(t, []Reason{Health, DiskFull, TokenExpiring, "personal"}, reasons)
	assert.NotContains(t, string(jsonapi.MustMarshal(events)), "private-laptop")
}
