package main

import (
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/e2e/instance"
	"toolgate/internal/cli/apiclient"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/temporalconn"
	"toolgate/internal/platform/vault"
)

// node is one toolgate process with a separate data directory.
type node struct {
	*instance.Process
	name string
	url  atomic.Pointer[string] // atomic, because clients read it while a fault restarts the process
}

func (n *node) start() error {
	if err := n.Start(); err != nil {
		return fmt.Errorf("%s: %w", n.name, err)
	}
	n.url.Store(new(n.URL))
	return nil
}

// The topologies that a run can use.
const (
	embeddedTopology  = "embedded"   // one `serve` with its own PostgreSQL and Temporal
	scaledOutTopology = "scaled-out" // as in docker-compose.yml, but with two `toolgate services` so that PostgreSQL and Temporal fail separately
)

// cluster holds the processes of one topology. In embeddedTopology, one node has every role.
type cluster struct {
	database, temporalServer *node
	gateways                 []*node
	toolgateNodes            []*node // the gateways and the worker
	started                  []*node

	adminKey  string
	masterKey vault.MasterKey
	ledger    *pgxpool.Pool
	unmount   func()

	faultRecord
}

func (c *cluster) start(ctx context.Context, topology, binary, dir string) (err error) {
	diskDir := filepath.Join(dir, "disk")
	if err := os.MkdirAll(diskDir, 0o700); err != nil {
		return err
	}
	if c.unmount, err = mountDatabaseDisk(diskDir); err != nil {
		return err
	}
	startNode := func(parent, name string, env []string, args ...string) *node {
		dataDir := filepath.Join(parent, name)
		n := &node{name: name, Process: &instance.Process{
			Binary: binary, DataDir: dataDir, LogPath: filepath.Join(dir, name+".log"), Env: env, Args: append(args, "--data", dataDir),
		}}
		if err == nil {
			if err = n.start(); err == nil {
				c.started = append(c.started, n)
			}
		}
		return n
	}
	c.masterKey, c.revokedAt = vault.NewMasterKey(), map[ids.UUID]time.Time{}
	env := []string{
		"TOOLGATE_MASTER_KEY=" + base64.StdEncoding.EncodeToString(c.masterKey[:]), "TOOLGATE_LISTEN=127.0.0.1:0", "TOOLGATE_DRAIN=5s",
		"TOOLGATE_MAX_AUTH_FAILURES=1000000", // all clients share one address, and some use a key that was just revoked
	}
	if topology == embeddedTopology {
		c.database = startNode(diskDir, "serve", env, "serve")
		c.temporalServer, c.gateways, c.toolgateNodes = c.database, []*node{c.database}, []*node{c.database}
	} else {
		var port string
		port, err = instance.FindFreePort()
		c.database = startNode(diskDir, "postgres", nil, "services")
		c.temporalServer = startNode(dir, "temporal", nil, "services", "--temporal-port", port)
	}
	if err != nil {
		return err
	}
	endpoints, err := c.readEndpoints()
	if err != nil {
		return err
	}
	if topology == scaledOutTopology {
		env = append(env, endpoints.ListVariables()...)
		c.toolgateNodes = []*node{startNode(dir, "serve-1", env, "serve"), startNode(dir, "serve-2", env, "serve"), startNode(dir, "worker", env, "worker")}
		c.gateways = c.toolgateNodes[:2]
	}
	if err != nil {
		return err
	}
	if c.ledger, err = db.Open(ctx, endpoints.DatabaseURL); err != nil {
		return err
	}
	c.adminKey, err = c.gateways[0].ReadDataFile("admin.key")
	return err
}

// readEndpoints returns the current addresses of the ledger and of Temporal.
func (c *cluster) readEndpoints() (temporalconn.Endpoints, error) {
	endpoints, err := temporalconn.ReadEndpoints(c.temporalServer.DataDir)
	if err != nil {
		return endpoints, err
	}
	database, err := temporalconn.ReadEndpoints(c.database.DataDir)
	endpoints.DatabaseURL = database.DatabaseURL
	return endpoints, err
}

// waitUntilHealthy returns when every Toolgate process reports that it can run calls.
func (c *cluster) waitUntilHealthy(ctx context.Context) error {
	return waitUntil(ctx, "every process is healthy", func() bool {
		return !slices.ContainsFunc(c.toolgateNodes, func(n *node) bool {
			return apiclient.Client{URL: n.URL}.Do(ctx, http.MethodGet, "/api/health", nil, nil) != nil
		})
	})
}

// waitUntil polls condition for at most waitTimeout.
func waitUntil(ctx context.Context, description string, condition func() bool) error {
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	for !condition() {
		if time.Sleep(100 * time.Millisecond); ctx.Err() != nil {
			return fmt.Errorf("wait until %s: %w", description, ctx.Err())
		}
	}
	return nil
}

func (c *cluster) shutDown() {
	if c.ledger != nil {
		c.ledger.Close()
	}
	for _, n := range c.toolgateNodes {
		if n.url.Load() != nil && n != c.database {
			n.Kill()
		}
	}
	for _, n := range c.started {
		_ = n.Stop() // each PostgreSQL must exit before its directory is removed
	}
	if c.unmount != nil {
		c.unmount()
	}
}

// dropExpiredClaims installs a trigger that makes an executing call appear unclaimed once its lease has expired, so that it is sent again.
func (c *cluster) dropExpiredClaims(ctx context.Context) error {
	_, err := c.ledger.Exec(ctx, `
		CREATE FUNCTION drop_claim() RETURNS trigger LANGUAGE plpgsql AS $$
		BEGIN
			OLD.status := 'authorized'; OLD.claim_token := NULL; OLD.send_count := 0;
			RETURN OLD;
		END $$;
		CREATE TRIGGER drop_claim BEFORE UPDATE ON invocations FOR EACH ROW
			WHEN (OLD.status = 'executing' AND OLD.due_at < clock_timestamp() AND NEW.error_code = 'outcome_unknown') EXECUTE FUNCTION drop_claim()`)
	return err
}

// waitUntilIdle returns when no call is open and no push or notification is pending, or when ctx ends.
func (c *cluster) waitUntilIdle(ctx context.Context) {
	for ctx.Err() == nil {
		hasOpenWork, err := db.QueryValue[bool](ctx, c.ledger, `
			SELECT EXISTS (SELECT FROM invocations WHERE ended_at IS NULL) OR EXISTS (SELECT FROM deliveries WHERE push_due_at IS NOT NULL)
				OR EXISTS (SELECT FROM notifications WHERE status = 'pending')`)
		if err == nil && !hasOpenWork {
			return
		}
		time.Sleep(250 * time.Millisecond)
	}
}
