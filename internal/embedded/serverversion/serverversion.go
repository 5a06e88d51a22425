// Package serverversion holds the rules that depend on the Temporal server's version.
package serverversion

import "fmt"

// FirstReleaseVersion is the server version in Toolgate's first release, which did not record it in the data directory.
const FirstReleaseVersion = "1.32.1"

// fastPathsTestedVersion is the version against whose source faststore and inprocess were checked.
// docs/architecture.md lists what to check before changing it.
const fastPathsTestedVersion = "1.32.4"

// SupportsFastPaths reports whether faststore and inprocess may be used with the given server version.
func SupportsFastPaths(version string) bool { return version == fastPathsTestedVersion }

const rebuildInstructions = "run 'toolgate backup' and 'toolgate restore' into a new data directory, which rebuilds Temporal's state from the ledger"

// CheckUpgrade returns an error, with the step to take, unless server version current can open data that version previous last used.
// Temporal supports only the same or the next minor version.
func CheckUpgrade(previous, current string) error {
	previousMajor, previousMinor, err := parseVersion(previous)
	if err != nil {
		return err
	}
	currentMajor, currentMinor, err := parseVersion(current)
	if err != nil {
		return err
	}
	mismatch := fmt.Sprintf("the data directory was last used by Temporal %s, and this Toolgate embeds Temporal %s", previous, current)
	switch {
	case currentMajor != previousMajor:
		return fmt.Errorf("%s, another major version: %s", mismatch, rebuildInstructions)
	case currentMinor < previousMinor:
		return fmt.Errorf("%s, which is older: start the newer Toolgate again, or restore a backup from before the upgrade into a new data directory", mismatch)
	case currentMinor > previousMinor+1:
		return fmt.Errorf("%s, which cannot skip a minor version: first start a Toolgate release that embeds Temporal %d.%d, or %s",
			mismatch, previousMajor, previousMinor+1, rebuildInstructions)
	default:
		return nil
	}
}

func parseVersion(version string) (major, minor int, err error) {
	if _, err := fmt.Sscanf(version, "%d.%d.", &major, &minor); err != nil {
		return 0, 0, fmt.Errorf("the Temporal version %q is not of the form MAJOR.MINOR.PATCH: %w", version, err)
	}
	return major, minor, nil
}
