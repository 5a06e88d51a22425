package main

import (
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/e2e/instance"
)

func TestMain(m *testing.M) {
	dispatchProcessRole()
	_ = flag.Set("test.parallel", "3") // the runs are not CPU-bound
	m.Run()
}

func runPlan(t *testing.T, p runConfig) report {
	t.Helper()
	t.Parallel()
	dir := t.TempDir()
	binary, err := instance.FindOrBuildBinary(dir)
	require.NoError(t, err)
	result, err := p.run(t.Context(), binary, dir)
	t.Cleanup(func() {
		logs, _ := filepath.Glob(filepath.Join(dir, "*.log"))
		for _, path := range logs {
			if text, _ := os.ReadFile(path); t.Failed() {
				t.Logf("end of %s:\n%s", filepath.Base(path), text[max(len(text)-3000, 0):])
			}
		}
	})
	require.NoError(t, err)
	return result
}

func TestFaultsCauseNoLostCallOrDuplicateEffect(t *testing.T) {
	t.Parallel()
	for _, topology := range []string{embeddedTopology, scaledOutTopology} {
		t.Run(topology, func(t *testing.T) {
			result := runPlan(t, runConfig{topology: topology, seed: 1, callCount: 600, faultCount: len(listFaults(topology, nil)), clientCount: 32})
			t.Log(result)
			assert.Empty(t, result.violations)
			for _, outcome := range []string{
				"succeeded", "succeeded, of which edited", "succeeded, of which on oauth", "succeeded, of which on stdio", "OAuth refreshes",
				"operations with no key that were retried", "failed outcome_unknown", "denied deny_policy_block", "expired action_expired", "cancelled cancelled",
			} {
				assert.Positive(t, result.outcomeCounts[outcome], "count of %q", outcome)
			}
		})
	}
}

func TestCheckerDetectsDuplicateEffectsWithoutClaims(t *testing.T) {
	result := runPlan(t, runConfig{topology: scaledOutTopology, seed: 1, callCount: 24, clientCount: 24, withoutClaims: true})
	assert.Contains(t, strings.Join(result.violations, "\n"), "duplicate effect", "%s", result)
}
