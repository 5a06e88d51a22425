// Package e2e tests the built binary through its public interfaces, on real PostgreSQL and Temporal.
// Most tests use a separate company on one shared server. Tests that stop or reconfigure a server start a dedicated one.
package e2e

import (
	"flag"
	"fmt"
	"os"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	temporal "go.temporal.io/sdk/client"

	"toolgate/e2e/instance"
)

var (
	binaryPath     string // the toolgate binary
	testBinaryPath string // this program, which also runs as a stdio server
	suiteTempDir   string
)

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "8") // exceeds the CPU count, because many tests wait for timers and leases
	if err := runSuite(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func runSuite(m *testing.M) (err error) {
	if suiteTempDir, err = os.MkdirTemp("", "toolgate-e2e-"); err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(suiteTempDir) }()
	if binaryPath, err = instance.FindOrBuildBinary(suiteTempDir); err != nil {
		return err
	}
	if testBinaryPath, err = os.Executable(); err != nil {
		return err
	}
	shared.server = newServer(suiteTempDir)
	code := m.Run()
	if err := shared.server.Stop(); err != nil {
		return fmt.Errorf("the shared server: %w", err)
	}
	if code != 0 {
		return fmt.Errorf("the shared server logged:\n%s", shared.server.getWarningLogs())
	}
	for _, filter := range []string{"test.run", "test.skip", "test.list"} {
		if flag.Lookup(filter).Value.String() != "" {
			return nil
		}
	}
	return checkRouteCoverage()
}

var shared struct {
	server *server
	once   sync.Once
	err    error
}

func getSharedServer(t *testing.T) *server {
	t.Helper()
	shared.once.Do(func() {
		if shared.err = shared.server.Start(); shared.err != nil {
			return
		}
		// A scheduled connection refresh would call a test's upstream and rotate its OAuth tokens at an arbitrary time.
		refreshSchedule := shared.server.dialTemporal(t).ScheduleClient().GetHandle(t.Context(), "upkeep")
		waitUntil(t, "the connection refresh schedule was paused", func() bool { return refreshSchedule.Pause(t.Context(), temporal.SchedulePauseOptions{}) == nil })
	})
	require.NoError(t, shared.err)
	return shared.server
}
