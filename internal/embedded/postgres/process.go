package postgres

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/user"
	"runtime"
	"strconv"
	"syscall"
	"time"
)

const (
	fastShutdown      = syscall.SIGINT  // ends sessions and writes a checkpoint
	immediateShutdown = syscall.SIGQUIT // leaves recovery to the next start
	stopTimeout       = 30 * time.Second
	quotedLogBytes    = 1000
)

// process is a child process that runs a PostgreSQL program.
type process struct {
	cmd      *exec.Cmd
	logPath  string
	logStart int64
	exited   chan struct{}
	err      error // set before exited closes
}

// start runs a program as PostgreSQL's user, with the locked home directory as its descriptor 3.
func (c *cluster) start(home *os.File, stdin io.Reader, program string, args ...string) (*process, error) {
	log, err := os.OpenFile(c.home+".log", os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer func() { _ = log.Close() }()
	logInfo, err := log.Stat()
	if err != nil {
		return nil, err
	}

	cmd := exec.Command(c.installation.GetProgramPath(program), args...)
	cmd.Dir = cmp.Or(c.workDir, "/")
	cmd.Env = append([]string{"PATH=/usr/bin:/bin", "LC_ALL=C"}, c.extraEnv...) // this process's environment may contain the master key
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, log, log
	cmd.ExtraFiles = []*os.File{home}
	// A separate process group prevents Ctrl-C from stopping the database before its clients.
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: c.account, Setpgid: true}
	setParentDeathSignal(cmd.SysProcAttr)

	p := &process{cmd: cmd, logPath: log.Name(), logStart: logInfo.Size(), exited: make(chan struct{})}
	started := make(chan error)
	go func() {
		// The parent-death signal is sent when the creating thread exits, so this thread must outlive the child.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			p.err = cmd.Wait()
			close(p.exited)
		}
	}()
	if err := <-started; err != nil {
		if c.account != nil {
			return nil, fmt.Errorf("run PostgreSQL as user %d, because it cannot run as root: %w", c.account.Uid, err)
		}
		return nil, fmt.Errorf("run PostgreSQL: %w", err)
	}
	return p, nil
}

func (p *process) stop() error {
	_ = p.cmd.Process.Signal(fastShutdown) // fails only if it has exited
	escalationTimer := time.AfterFunc(stopTimeout, func() { _ = p.cmd.Process.Signal(immediateShutdown) })
	defer escalationTimer.Stop()
	return p.wait()
}

// wait blocks until the process exits, and returns an error unless its exit status is 0.
func (p *process) wait() error {
	<-p.exited
	if p.err != nil {
		return p.newExitError()
	}
	return nil
}

// newExitError returns an error with the exit status and the last quotedLogBytes of the program's output.
func (p *process) newExitError() error {
	output, _ := os.ReadFile(p.logPath) // if the log is unreadable, only the exit status is reported
	output = output[min(len(output), max(int(p.logStart), len(output)-quotedLogBytes)):]
	return fmt.Errorf("%s exited (%s); from %s: %s", p.cmd.Path, p.cmd.ProcessState, p.logPath, bytes.TrimSpace(output))
}

// prepareHomeDir creates home with mode 0700, and returns the account that owns it and runs PostgreSQL.
// That is nil, meaning the current user, unless the current user is root, as which PostgreSQL does not run.
func prepareHomeDir(home string) (*syscall.Credential, error) {
	if err := os.MkdirAll(home, 0o700); err != nil {
		return nil, err
	}
	if err := os.Chmod(home, 0o700); err != nil {
		return nil, fmt.Errorf("the data directory belongs to another user: %w", err)
	}
	if os.Geteuid() != 0 {
		return nil, nil
	}
	info, err := os.Stat(home)
	if err != nil {
		return nil, err
	}
	if owner, ok := info.Sys().(*syscall.Stat_t); ok && owner.Uid != 0 {
		return &syscall.Credential{Uid: owner.Uid, Gid: owner.Gid}, nil
	}
	account, err := findUnprivilegedAccount()
	if err != nil {
		return nil, err
	}
	return account, os.Chown(home, int(account.Uid), int(account.Gid))
}

// chownToAccount makes PostgreSQL's user the owner of path.
func (c *cluster) chownToAccount(path string) error {
	if c.account == nil {
		return nil
	}
	return os.Lchown(path, int(c.account.Uid), int(c.account.Gid))
}

func findUnprivilegedAccount() (*syscall.Credential, error) {
	for _, name := range []string{"postgres", "nobody"} {
		account, err := user.Lookup(name)
		if err != nil {
			continue
		}
		uid, uidErr := strconv.Atoi(account.Uid)
		gid, gidErr := strconv.Atoi(account.Gid)
		return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}, errors.Join(uidErr, gidErr)
	}
	return nil, errors.New("PostgreSQL cannot run as root, and there is no user named postgres or nobody: add one, or run Toolgate as an ordinary user")
}
