package e2e

import (
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	landlock "github.com/landlock-lsm/go-landlock/landlock/syscall"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// startTCPForwarder returns a loopback port whose connections are forwarded to the connections that dial returns.
func startTCPForwarder(t *testing.T, dial func() (net.Conn, error)) int {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	copyAndClose := func(destination, source net.Conn) {
		_, _ = io.Copy(destination, source)
		_ = destination.Close()
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			if target, err := dial(); err == nil {
				go copyAndClose(target, client)
				go copyAndClose(client, target)
			}
		}
	}()
	return listener.Addr().(*net.TCPAddr).Port
}

func TestSandboxBlocksPostgreSQLAndTemporalPorts(t *testing.T) {
	t.Parallel()
	cluster := startCluster(t, newServices(t.TempDir()))
	endpoints := cluster.services.readServices(t)
	database, err := pgconn.ParseConfig(endpoints.DatabaseURL)
	require.NoError(t, err)
	options, err := endpoints.Temporal.BuildClientOptions(slog.Default())
	require.NoError(t, err)
	options.ConnectionOptions.TLS.NextProtos = []string{"h2"}
	databaseNetwork, databaseAddress := pgconn.NetworkAddress(database.Host, database.Port)
	databasePort := startTCPForwarder(t, func() (net.Conn, error) { return net.Dial(databaseNetwork, databaseAddress) })
	// The forwarder presents the client certificate, so this port is a Temporal without authentication.
	temporalPort := startTCPForwarder(t, func() (net.Conn, error) { return tls.Dial("tcp", options.HostPort, options.ConnectionOptions.TLS) })
	withoutPassword := fmt.Sprintf("host=127.0.0.1 port=%d user=%s dbname=%s sslmode=disable", databasePort, database.User, database.Database)
	cluster.env = append(cluster.env, "TOOLGATE_DATABASE_URL="+withoutPassword+" password="+database.Password)
	withAuthenticatedTemporal := cluster.env
	var adminKey string
	connectProbe := func(c *company, name, sandbox string) apiResponse {
		c.approveProbeServer(name, nil, `, "sandbox": `+sandbox).requireStatus(http.StatusCreated)
		return c.connectApp(fmt.Sprintf(`{"galleryKey": "stdio", "name": "check %s", "configValues": {"templateId": %[1]q}}`, name))
	}

	cluster.env = append(cluster.env, fmt.Sprintf("TOOLGATE_TEMPORAL_ADDRESS=127.0.0.1:%d", temporalPort), "TOOLGATE_TEMPORAL_TLS=false",
		"TOOLGATE_TEMPORAL_TLS_CA=", "TOOLGATE_TEMPORAL_TLS_CERT=", "TOOLGATE_TEMPORAL_TLS_KEY=")
	if abi, _ := landlock.LandlockGetABIVersion(); abi >= 4 {
		s := startNodeAtLandlockABI(t, cluster, "4", &adminKey)
		c := s.createCompany(t)
		c.approveProbeServer("default", nil, "").requireStatus(http.StatusCreated)
		c.approveProbeServer("exempt", nil, fmt.Sprintf(`, "sandbox": {"allowPorts": [%d, %d]}`, databasePort, temporalPort)).requireStatus(http.StatusCreated)
		c.connectTemplate("default")
		c.connectTemplate("exempt")
		c.allowAllTools()
		agent := c.createAgent()
		assert.Equal(t, "ok", agent.runProbe("default", "tcp", s.URL[len("http://"):]))
		assert.Contains(t, agent.runProbe("default", "postgres", withoutPassword), "permission denied")
		assert.Contains(t, agent.runProbe("exempt", "postgres", withoutPassword), "password authentication failed")
		assert.Contains(t, agent.runProbe("exempt", "tcp", fmt.Sprintf("127.0.0.1:%d", temporalPort)), "permission denied")
		require.NoError(t, s.Stop())
	}

	s := startNodeAtLandlockABI(t, cluster, "2", &adminKey)
	c := s.createCompany(t)
	assert.Regexp(t, "Temporal on port .* accepts clients without credentials",
		connectProbe(c, "online", `{}`).requireStatus(http.StatusBadGateway).requireString("error"))
	connectProbe(c, "offline", `{"network": false}`).requireStatus(http.StatusCreated)
	require.NoError(t, s.Stop())

	// A password in the URL is not sufficient if PostgreSQL accepts connections without one.
	ledger := cluster.services.openLedger(t)
	hbaPath := filepath.Join(cluster.services.DataDir, "postgres/data/pg_hba.conf")
	require.NoError(t, os.WriteFile(hbaPath, []byte("local all all trust\n"), 0o600))
	_, err = ledger.Exec(t.Context(), "SELECT pg_reload_conf()")
	require.NoError(t, err)
	cluster.env = withAuthenticatedTemporal
	c = startNodeAtLandlockABI(t, cluster, "2", &adminKey).createCompany(t)
	assert.Regexp(t, "PostgreSQL on port .* accepts clients without credentials",
		connectProbe(c, "online", `{}`).requireStatus(http.StatusBadGateway).requireString("error"))
}
