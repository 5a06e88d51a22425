package e2e

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

// With this argument, the test binary is an MCP server whose probe tool attempts one operation and reports the result.
const probeServerArg = "probe-server"

func init() {
	if len(os.Args) < 2 || os.Args[1] != probeServerArg {
		return
	}
	var server faultyStdioServer
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		message := gjson.Parse(input.Text())
		switch id := message.Get("id").Raw; message.Get("method").String() {
		case "tools/list":
			server.writeResult(id, `{"tools": [{"name": "probe"}]}`)
		case "tools/call":
			output, err := runProbe(message.Get("params.arguments.operation").String(), os.ExpandEnv(message.Get("params.arguments.target").String()))
			if err != nil {
				output = "error: " + err.Error()
			}
			server.respondWithText(id, output)
		default:
			server.handleMessage(message)
		}
	}
	os.Exit(0)
}

func runProbe(operation, target string) (string, error) {
	switch operation {
	case "read":
		content, err := os.ReadFile(target)
		return fmt.Sprintf("%d bytes", len(content)), err
	case "write":
		return "ok", os.WriteFile(target, []byte("x"), 0o600)
	case "tcp":
		conn, err := net.Dial("tcp", target)
		if err != nil {
			return "", err
		}
		return "ok", conn.Close()
	case "postgres":
		conn, err := pgconn.Connect(context.Background(), target)
		if err != nil {
			return "", err
		}
		return "ok", conn.Close(context.Background())
	}
	return target, nil
}

// approveProbeServer creates a template for the probe server. extraFields starts with a comma.
func (c *company) approveProbeServer(name string, args []string, extraFields string) apiResponse {
	c.t.Helper()
	return c.admin.post(c.toolsPath+"/stdio-templates", `{"templateId": %q, "name": %[1]q, "command": %q, "args": ["%s"] %s}`,
		name, testBinaryPath, strings.Join(append([]string{probeServerArg}, args...), `", "`), extraFields)
}

func (c *company) connectTemplate(name string) string {
	c.t.Helper()
	return c.createConnection(name, `"transport": "local_stdio", "config": {"templateId": %q}`, name)
}

func (a agent) runProbe(connection, operation, target string) string {
	a.t.Helper()
	return a.invokeAndWait(connection+".probe", fmt.Sprintf(`{"operation": %q, "target": %q}`, operation, target)).requireField("status", "succeeded").
		requireString("result.content.0.text")
}

func getNpmServerScript(t *testing.T, name string) string {
	t.Helper()
	script, err := filepath.Abs("node_modules/@modelcontextprotocol/server-" + name + "/dist/index.js")
	require.NoError(t, err)
	require.FileExists(t, script, "run scripts/node.sh")
	return script
}

// createResolvedTempDir returns a temporary directory whose path has no symbolic links, as in a template's grants.
func createResolvedTempDir(t *testing.T) string {
	t.Helper()
	dir, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	return dir
}
