package main

import (
	"fmt"
	"os/exec"
	"strings"
	"time"
)

const hookCallCount = 200

// benchmarkHook measures `toolgate hook` from process start to exit, for a command that the default rules allow.
func benchmarkHook(b *bench) {
	s := b.startServer()
	s.admin.post(s.toolsPath+"/coding-agent/enable", `{}`)
	caller := s.createAgent()
	runHook := func(eventName string, callID int) time.Duration {
		cmd := exec.Command(b.binaryPath, "hook", "--client", "claude-code")
		cmd.Env = []string{"TOOLGATE_URL=" + s.URL, "TOOLGATE_KEY=" + caller.Key}
		cmd.Stdin = strings.NewReader(fmt.Sprintf(`{"hook_event_name": %q, "session_id": "s", "cwd": "/srv/project", "tool_use_id": "%d",
			"tool_name": "Bash", "tool_input": {"command": "cd web && npm test 2>&1 | tail -20"}}`, eventName, callID))
		return measureDuration(func() {
			if output, err := cmd.CombinedOutput(); err != nil || string(output) != "{}" {
				panic(fmt.Sprintf("toolgate hook for %s: %v: %.500s", eventName, err, output))
			}
		})
	}
	var before, after []time.Duration
	for callID := range hookCallCount {
		before, after = append(before, runHook("PreToolUse", callID)), append(after, runHook("PostToolUse", callID))
	}
	b.addRows(newLatencyRow("toolgate hook, allowed command", before).withNote("target 30 ms, process start included"))
	b.addRows(newLatencyRow("toolgate hook, outcome report", after))
}
