package e2e

import (
	"bufio"
	"encoding/base64"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

// stdioServerArg, followed by a directory, makes the test binary run as a faultyStdioServer.
const stdioServerArg = "stdio-server"

func init() {
	if len(os.Args) == 3 && os.Args[1] == stdioServerArg {
		(&faultyStdioServer{dir: os.Args[2]}).serve()
	}
}

// faultyStdioServer is an MCP server that simulates failures. Flag files in dir control it, and it logs events to dir/journal.
type faultyStdioServer struct {
	dir          string
	barrierCalls []string // the request ID and the response text of each blocked "barrier" call
}

func (s *faultyStdioServer) hasFlag(flag string) bool {
	_, err := os.Stat(filepath.Join(s.dir, flag))
	return err == nil
}

func (s *faultyStdioServer) appendToJournal(line string) {
	if file, err := os.OpenFile(filepath.Join(s.dir, "journal"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600); err == nil {
		_, _ = fmt.Fprintln(file, line)
		_ = file.Close()
	}
}

func (s *faultyStdioServer) serve() {
	s.appendToJournal("start")
	token := os.Getenv("TOKEN")
	fmt.Printf("booting v2 with %s\n{\"level\":\"info\"}\n", token)
	fmt.Fprintf(os.Stderr, "using %s\nencoded %s\n", token, base64.StdEncoding.EncodeToString([]byte(token)))
	if s.hasFlag("fail_start") {
		fmt.Fprintln(os.Stderr, "cannot open the database")
		os.Exit(3)
	}
	for s.hasFlag("delay_start") {
		time.Sleep(10 * time.Millisecond)
	}
	input := bufio.NewScanner(os.Stdin)
	for input.Buffer(nil, 16<<20); input.Scan(); {
		s.handleMessage(gjson.Parse(input.Text()))
	}
	if s.hasFlag("ignore_eof") {
		time.Sleep(time.Hour)
	}
	os.Exit(0)
}

// writeResult writes a JSON-RPC response with id as the last member, as the TypeScript SDK does.
func (s *faultyStdioServer) writeResult(id, result string) {
	fmt.Printf(`{"result":%s,"jsonrpc":"2.0","id":%s}`+"\r\n", result, id)
}

func (s *faultyStdioServer) respondWithText(id, text string) {
	s.writeResult(id, fmt.Sprintf(`{"content":[{"type":"text","text":%q}]}`, text))
}

func (s *faultyStdioServer) handleMessage(m gjson.Result) {
	id, method := m.Get("id").Raw, m.Get("method").String()
	switch isStateless := s.hasFlag("stateless"); {
	case method == "notifications/cancelled":
		s.appendToJournal("cancelled")
	case id == "":
	case isStateless && !m.Get(`params._meta.io\.modelcontextprotocol/protocolVersion`).Exists():
		fmt.Printf(`{"jsonrpc":"2.0","id":%s,"error":{"code":-32601,"message":"Method not found"}}`+"\n", id)
	case isStateless && method == "server/discover":
		s.writeResult(id, `{"supportedVersions":["2026-07-28"]}`)
	case method == "initialize":
		s.writeResult(id, `{"protocolVersion":"2024-11-05"}`)
	case method == "tools/list":
		tools := "get_pid get_env get_big get_malformed echo barrier hang spawn write_and_exit add_tool block_stdin"
		if s.hasFlag("extra_tool") {
			tools += " new_tool"
		}
		s.writeResult(id, `{"tools":[{"name":"`+strings.ReplaceAll(tools, " ", `"},{"name":"`)+`"}]}`)
	case method == "tools/call":
		s.appendToJournal(m.Get("params.name").String())
		s.callTool(id, m.Get("params.name").String(), m.Get("params.arguments"))
	default:
		os.Exit(9) // some older servers exit on an unknown method
	}
}

func (s *faultyStdioServer) callTool(id, tool string, arguments gjson.Result) {
	switch tool {
	case "get_pid":
		s.respondWithText(id, strconv.Itoa(os.Getpid()))
	case "get_env":
		s.respondWithText(id, strings.Join(os.Environ(), ";"))
	case "get_big":
		s.respondWithText(id, strings.Repeat("x", int(arguments.Get("bytes").Int())))
	case "get_malformed":
		s.writeResult(id, `{"isError":true,"isError":false}`)
	case "echo":
		s.writeResult(id, `{"content":[],"structuredContent":`+arguments.Raw+`}`)
	case "barrier": // blocks until n calls are open, then responds in reverse order
		if s.barrierCalls = append(s.barrierCalls, id, arguments.Get("value").Raw); len(s.barrierCalls) == 2*int(arguments.Get("n").Int()) {
			for ; len(s.barrierCalls) > 0; s.barrierCalls = s.barrierCalls[:len(s.barrierCalls)-2] {
				s.respondWithText(s.barrierCalls[len(s.barrierCalls)-2], s.barrierCalls[len(s.barrierCalls)-1])
			}
		}
	case "spawn":
		child := exec.Command("/bin/sh", "-c", "trap '' TERM; exec sleep 600")
		child.Stdout = os.Stdout
		if child.Start() == nil {
			s.respondWithText(id, strconv.Itoa(child.Process.Pid))
		}
	case "write_and_exit":
		os.Exit(7)
	case "block_stdin":
		s.respondWithText(id, "blocked")
		time.Sleep(time.Hour)
	case "add_tool":
		fmt.Println(`{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}`)
		s.respondWithText(id, "extra_tool")
	}
}

// stdioFixture controls a faultyStdioServer, its template and its connection.
type stdioFixture struct {
	faultyStdioServer
	company            *company
	name, connectionID string
}

// approveFaultyStdioServer creates a stdio template for a faultyStdioServer that starts with flags set.
func (c *company) approveFaultyStdioServer(name string, flags ...string) *stdioFixture {
	c.t.Helper()
	s := &stdioFixture{faultyStdioServer: faultyStdioServer{dir: c.t.TempDir()}, company: c, name: name}
	for _, flag := range flags {
		s.setFlag(flag)
	}
	c.admin.createResource(c.toolsPath+"/stdio-templates", `{"templateId": %q, "name": "Faulty", "command": %q, "args": [%q, %q], "envKeys": ["TOKEN", "REGION"]}`,
		name, testBinaryPath, stdioServerArg, s.dir)
	return s
}

// connect creates the connection and discovers its tools. extraConfig and extraFields are empty or start with a comma.
func (s *stdioFixture) connect(extraConfig, extraFields string, args ...any) *stdioFixture {
	s.company.t.Helper()
	s.connectionID = s.company.createConnection(s.name, `"transport": "local_stdio", "config": {"templateId": %q %s} %s`, s.name, extraConfig,
		fmt.Sprintf(extraFields, args...))
	s.company.t.Cleanup(func() { _ = os.Remove(filepath.Join(s.dir, "delay_start")) })
	return s
}

func (s *stdioFixture) getConnectionPath() string { return "/api/tool-connections/" + s.connectionID }

func (s *stdioFixture) setFlag(flag string) {
	require.NoError(s.company.t, os.WriteFile(filepath.Join(s.dir, flag), nil, 0o600))
}

func (s *stdioFixture) clearFlag(flag string) {
	require.NoError(s.company.t, os.Remove(filepath.Join(s.dir, flag)))
}

// countEvents returns how many journal lines equal event: "start", "cancelled" or a tool name.
func (s *stdioFixture) countEvents(event string) int {
	journal, _ := os.ReadFile(filepath.Join(s.dir, "journal")) // the file does not exist before the first start
	return strings.Count("\n"+strings.ReplaceAll(string(journal), "\n", "\n\n"), "\n"+event+"\n")
}

// listCallSlots returns the company's runtime slots as a JSON array, oldest first. It omits discovery slots,
// which a background catalog refresh can add and remove at any time.
func (c *company) listCallSlots() apiResponse {
	c.t.Helper()
	response := c.admin.get(c.toolsPath + "/runtime-slots").requireOK()
	var slots []string
	for _, slot := range response.getField("runtimeSlots").Array() {
		if slot.Get("caller.type").Exists() || slot.Get("sessionScope").Str == "shared" {
			slots = append(slots, slot.Raw)
		}
	}
	response.Body = []byte("[" + strings.Join(slots, ",") + "]")
	return response
}

// getSlot returns the connection's oldest slot that is not a discovery slot.
func (s *stdioFixture) getSlot() apiResponse {
	s.company.t.Helper()
	return s.company.listCallSlots().selectField(`#(connectionId=="` + s.connectionID + `")`)
}

func (s *stdioFixture) waitForSlotStatus(status string) (slot apiResponse) {
	s.company.t.Helper()
	waitUntil(s.company.t, "the slot was "+status, func() bool {
		slot = s.getSlot()
		return slot.getField("status").String() == status
	})
	return slot
}

func (s *stdioFixture) controlSlot(action string) apiResponse {
	s.company.t.Helper()
	return s.company.admin.post(s.company.toolsPath+"/runtime-slots/"+s.getSlot().requireString("id")+"/"+action, `{}`).requireOK()
}

// invokeForText calls scope with no arguments, requires success, and returns the first text block.
func (a agent) invokeForText(scope string) string {
	a.t.Helper()
	return a.invokeAndWait(scope, `{}`).requireField("status", "succeeded").requireString("result.content.0.text")
}

// getProcessField returns the ps column of process pid, or "" if the process does not exist.
func getProcessField(column, pid string) string {
	output, _ := exec.Command("ps", "-o", column+"=", "-p", pid).Output() // fails if the process does not exist
	return strings.TrimSpace(string(output))
}

// waitForProcessExit waits until each of pids has exited. A zombie counts as exited, because only init can reap an orphan.
func waitForProcessExit(t *testing.T, pids ...string) {
	t.Helper()
	require.NotEmpty(t, getProcessField("stat", strconv.Itoa(os.Getpid())), "the tests need ps")
	for _, pid := range pids {
		waitUntil(t, "process "+pid+" exited", func() bool { state := getProcessField("stat", pid); return state == "" || state[0] == 'Z' })
	}
}
