package e2e

import (
	"fmt"
	"io"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// terminalProcess is a toolgate command attached to a pseudo-terminal.
type terminalProcess struct {
	*cliProcess
	pty *os.File
}

func (r cliRunner) startOnTerminal(args ...string) terminalProcess {
	r.t.Helper()
	pty, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = pty.Close() })
	require.NoError(r.t, unix.IoctlSetPointerInt(int(pty.Fd()), unix.TIOCSPTLCK, 0))
	ptyNumber, err := unix.IoctlGetInt(int(pty.Fd()), unix.TIOCGPTN)
	require.NoError(r.t, err)
	tty, err := os.OpenFile(fmt.Sprint("/dev/pts/", ptyNumber), os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(r.t, err)
	defer func() { _ = tty.Close() }()

	process := &cliProcess{t: r.t, cmd: r.withEnv("TERM=xterm", "NO_COLOR=").newCommand(args)}
	process.cmd.Stdin, process.cmd.Stdout, process.cmd.Stderr = tty, tty, tty
	require.NoError(r.t, process.cmd.Start())
	go func() { _, _ = io.Copy(&process.stdout, pty) }() // returns when the command exits
	return terminalProcess{process, pty}
}

// respondToPrompt waits until prompt has been printed count times, and then writes line to the terminal.
func (t terminalProcess) respondToPrompt(prompt string, count int, line string) terminalProcess {
	t.t.Helper()
	t.waitForOutput(prompt, count)
	_, err := io.WriteString(t.pty, line+"\n")
	require.NoError(t.t, err)
	return t
}

func TestCLIPromptsOnTerminal(t *testing.T) {
	c := newCompany(t)
	u, notes := newNotesUpstream(t)
	cli := c.newCLI()
	connect := cli.startOnTerminal("connect", u.URL+"/mcp", "--name", "notes")
	waitUntil(t, "terminal echo was disabled", func() bool {
		termios, err := unix.IoctlGetTermios(int(connect.pty.Fd()), unix.TCGETS)
		return err == nil && termios.Lflag&unix.ECHO == 0
	})
	connect.respondToPrompt("bearer token", 1, u.key).requireExitCode(0).waitForOutput("approvals watch", 1).requireNoOutput(u.key)

	const prompt = "[s]kip?"
	caller, watchCommand := c.createAgent(), cli.startOnTerminal("approvals", "watch")
	watchCommand.respondToPrompt("Watching", 1, "a\napprove").waitForOutput("approve\r\n", 1) // input before the first prompt must be discarded
	declinedID, _ := caller.invoke("notes.delete_note", `{"id": 1}`).requirePendingApproval()
	watchCommand.respondToPrompt("notes.delete_note for Test agent: ", 1, "").respondToPrompt(prompt, 2, "d").respondToPrompt("Reason", 1, "Keep it").
		waitForOutput("Declined", 1)
	require.Contains(t, caller.waitForResult(declinedID).requireString("error.message"), "Keep it")

	_, alreadyDeclinedID := caller.invoke("notes.delete_note", `{"id": 2}`).requirePendingApproval()
	watchCommand.waitForOutput(prompt, 3)
	c.postDecision(c.admin, "decline", alreadyDeclinedID).requireOK()
	watchCommand.respondToPrompt(prompt, 3, "a").waitForOutput("already rejected", 1)

	approvedID, _ := caller.invoke("notes.create_note", `{"title": "Typed"}`).requirePendingApproval()
	watchCommand.respondToPrompt(prompt, 4, "a").waitForOutput("Approved", 1).interrupt().requireOutput("\x1b[31mdestructive\x1b[0m", "Ask first: notes")
	caller.waitForResult(approvedID).requireField("status", "succeeded")
	require.Len(t, notes.ListNotes(), 3)
}

func TestCLIApprovesOnlyConfirmedRequestsOnTerminal(t *testing.T) {
	c := newCompany(t)
	caller, _ := c.setUpNotes()
	listedID, _ := caller.invoke("notes.create_note", `{"title": "Listed"}`).requirePendingApproval()
	const prompt = "Type yes to approve 1 call"
	c.newCLI().startOnTerminal("approvals", "approve", "--all").respondToPrompt(prompt, 1, "y").requireExitCode(1).waitForOutput("no request was decided", 1)

	command := c.newCLI().startOnTerminal("approvals", "approve", "--all")
	command.waitForOutput(prompt, 1).requireOutput("Listed")
	_, laterRequestID := caller.invoke("notes.create_note", `{"title": "Later"}`).requirePendingApproval()
	command.respondToPrompt(prompt, 1, "yes").requireExitCode(0).waitForOutput("1 decision recorded", 1)
	caller.waitForResult(listedID).requireField("status", "succeeded")
	c.getActionRequest(c.admin, laterRequestID).requireField("request.status", "pending")
}
