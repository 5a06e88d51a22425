package postgres

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const (
	binVariable = "TOOLGATE_POSTGRES_BIN"
	// minNewMajor is the oldest version for a new cluster. An existing cluster opens with its own version.
	minNewMajor = 15
)

var versionPattern = regexp.MustCompile(`\(PostgreSQL\) (\d+)([a-z]*)`)

// Installation is a directory that contains PostgreSQL's server programs.
type Installation struct {
	Dir          string
	Major        int
	isPrerelease bool
}

// GetProgramPath returns the path of one of the installation's programs.
// If Dir has symbolic links to only some of them, the others are in the directory of the links' targets.
func (i Installation) GetProgramPath(program string) string {
	path := filepath.Join(i.Dir, program)
	if _, err := os.Stat(path); err != nil {
		if target, err := filepath.EvalSymlinks(filepath.Join(i.Dir, "postgres")); err == nil {
			return filepath.Join(filepath.Dir(target), program)
		}
	}
	return path
}

// FindInstallation returns an installation of clusterMajor or, if that is 0, the newest one for a new cluster.
func FindInstallation(ctx context.Context, clusterMajor int) (Installation, error) {
	installations := listInstallations(ctx, listCandidateDirs())
	var unsuitable []string
	for _, i := range installations {
		if i.Major == clusterMajor || clusterMajor == 0 && i.Major >= minNewMajor {
			return i, nil
		}
		unsuitable = append(unsuitable, fmt.Sprintf("%d in %s", i.Major, i.Dir))
	}
	if err := ctx.Err(); err != nil {
		return Installation{}, err
	}

	found := "none was found"
	if len(unsuitable) > 0 {
		found = "found only " + strings.Join(unsuitable, ", ")
	} else if dir := os.Getenv(binVariable); dir != "" {
		found += " in " + dir
	}
	if clusterMajor == 0 {
		return Installation{}, fmt.Errorf("PostgreSQL %d or newer is needed, but %s: install it, or set %s to the directory that contains postgres and initdb",
			minNewMajor, found, binVariable)
	}
	return Installation{}, fmt.Errorf("the data directory was made by PostgreSQL %[1]d and needs that version, but %[2]s: "+
		"install it (apt install postgresql-%[1]d, brew install postgresql@%[1]d, or postgresql=%[1]d from conda-forge), or add its bin directory to %[3]s; "+
		"'%[4]s' can then move the data to a newer version", clusterMajor, found, binVariable, UpgradeCommand)
}

// listInstallations returns the installations in dirs, newest first, with prereleases after all releases.
func listInstallations(ctx context.Context, dirs []string) []Installation {
	var releases, prereleases []Installation
	for _, dir := range dirs {
		if i, ok := InspectInstallation(ctx, dir); ok && i.isPrerelease {
			prereleases = append(prereleases, i)
		} else if ok {
			releases = append(releases, i)
		}
	}
	slices.SortStableFunc(releases, func(a, b Installation) int { return b.Major - a.Major })
	return append(releases, prereleases...)
}

// listCandidateDirs returns the directories to search, in order of preference among equal versions. scripts/postgres.sh searches the same ones.
func listCandidateDirs() []string {
	if list := os.Getenv(binVariable); list != "" {
		return filepath.SplitList(list)
	}
	dirs := filepath.SplitList(os.Getenv("PATH"))
	patterns := []string{
		"/usr/lib/postgresql/*/bin", // Debian and Ubuntu
		"/usr/pgsql-*/bin",          // PostgreSQL's own RPMs
		"/opt/homebrew/opt/postgresql*/bin",
		"/usr/local/opt/postgresql*/bin",
		"/home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
		"/opt/toolgate/postgres/bin", // installed by `make run` as root
	}
	if home, err := os.UserHomeDir(); err == nil {
		dirs = append(dirs, filepath.Join(home, ".cache/toolgate/postgres/bin")) // installed by `make run` as another user
	}
	if prefix := os.Getenv("CONDA_PREFIX"); prefix != "" {
		dirs = append(dirs, filepath.Join(prefix, "bin"))
	}
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(pattern) // fails only on a malformed pattern
		dirs = append(dirs, matches...)
	}
	return dirs
}

// InspectInstallation returns the installation in dir, and whether there is one.
func InspectInstallation(ctx context.Context, dir string) (Installation, bool) {
	dir, err := filepath.Abs(dir)
	if _, statErr := os.Stat(filepath.Join(dir, "initdb")); err != nil || statErr != nil {
		return Installation{}, false
	}
	out, err := exec.CommandContext(ctx, filepath.Join(dir, "postgres"), "--version").Output()
	match := versionPattern.FindSubmatch(out)
	if err != nil || match == nil {
		return Installation{}, false
	}
	major, err := strconv.Atoi(string(match[1]))
	return Installation{Dir: dir, Major: major, isPrerelease: len(match[2]) > 0}, err == nil
}
