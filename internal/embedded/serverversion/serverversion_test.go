package serverversion

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestCheckUpgradeAcceptsSameAndNextMinorVersion(t *testing.T) {
	for _, current := range []string{"1.32.0", "1.32.1", "1.32.10", "1.33.0"} {
		assert.NoError(t, CheckUpgrade("1.32.1", current), current)
	}
	assert.NoError(t, CheckUpgrade("1.99.3", "1.100.0"))
}

func TestCheckUpgradeErrorNamesRemedy(t *testing.T) {
	for current, expected := range map[string]string{
		"1.34.0": "first start a Toolgate release that embeds Temporal 1.33, or run 'toolgate backup'",
		"1.31.9": "start the newer Toolgate again",
		"2.32.1": "another major version: run 'toolgate backup'",
		"latest": `"latest" is not of the form`,
	} {
		assert.ErrorContains(t, CheckUpgrade("1.32.1", current), expected)
	}
}

func TestFastPathsRequireExactTestedVersion(t *testing.T) {
	assert.True(t, SupportsFastPaths(fastPathsTestedVersion))
	for _, version := range []string{FirstReleaseVersion, fastPathsTestedVersion + "0", fastPathsTestedVersion + "-rc.1", "2.0.0"} {
		assert.False(t, SupportsFastPaths(version), version)
	}
}
