package e2e

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestConformanceOfOAuth(t *testing.T) {
	t.Parallel()
	driverPath := getConformanceProgram(t, "client")
	const suiteScenarioCount = 14
	for revision, extraScenarios := range map[string][]string{
		"2025-03-26": {"2025-03-26-oauth-metadata-backcompat", "2025-03-26-oauth-endpoint-fallback"},
		"2025-11-25": nil,
		statelessRevision: {
			"resource-mismatch", "offline-access-scope", "offline-access-not-supported", "authorization-server-migration", "metadata-issuer-mismatch",
			"iss-supported", "iss-not-advertised", "iss-supported-missing", "iss-wrong-issuer", "iss-unexpected", "iss-normalized",
		},
		"extension": {"client-credentials-basic", "client-credentials-jwt"},
	} {
		dir, expected := t.TempDir(), len(extraScenarios)
		runClientSuite := func(args ...string) {
			if revision != "extension" {
				args = append(args, "--spec-version", revision)
			}
			_ = newNodeCommand(t, conformanceSuitePath,
				append([]string{"client", "--command", driverPath, "--output-dir", dir, "--timeout", "120000"}, args...)...).Run()
		}
		if revision == "2025-11-25" || revision == statelessRevision {
			runClientSuite("--suite", "auth")
			expected += suiteScenarioCount
		}
		for _, scenario := range extraScenarios {
			runClientSuite("--scenario", "auth/"+scenario)
		}
		assert.Len(t, expectedFailures{}.checkResults(t, revision, filepath.Join(dir, "auth"), ""), expected)
	}
}
