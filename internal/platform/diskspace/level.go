package diskspace

import (
	"cmp"
	"syscall"
)

// Level classifies the free space. A higher level is worse.
type Level int

// The levels, in increasing severity.
const (
	Sufficient Level = iota
	Low              // below twice the minimum: an alert is raised
	Full             // below the minimum, or a write has failed: new calls are rejected
)

// The default minimum is an eighth of the file system, within these bounds. The lower bound covers the write-ahead log's
// growth while retention deletes large results. The upper bound keeps a large, nearly full disk usable.
const (
	defaultMinFreeLowerBound = 128 << 20
	defaultMinFreeUpperBound = 1 << 30
)

// minHysteresisBytes exceeds one segment of the write-ahead log, which PostgreSQL adds and removes routinely.
const minHysteresisBytes = 24 << 20

type sample struct {
	freeBytes, totalBytes, minFreeBytes int64
	level                               Level
}

// isKnown is false before the first reading, and for a file system that reports no size, as some network mounts do.
func (s *sample) isKnown() bool { return s.totalBytes > 0 }

// newSample classifies a reading. Leaving the previous level takes more free space than entering it,
// so that the level does not oscillate at a threshold.
func newSample(freeBytes, totalBytes, configuredMinFree int64, previous Level) sample {
	minFree := cmp.Or(configuredMinFree, min(max(totalBytes/8, defaultMinFreeLowerBound), defaultMinFreeUpperBound))
	isBelow := func(level Level, multiple int64) bool {
		if previous >= level {
			return (freeBytes-max(minFree/8, minHysteresisBytes))/multiple < minFree
		}
		return freeBytes/multiple < minFree
	}
	s := sample{freeBytes: freeBytes, totalBytes: totalBytes, minFreeBytes: minFree}
	switch {
	case !s.isKnown():
	case isBelow(Full, 1):
		s.level = Full
	case isBelow(Low, 2):
		s.level = Low
	}
	return s
}

// readFileSystem returns the bytes that an unprivileged user can still write, and the file system's size.
func readFileSystem(directory string) (freeBytes, totalBytes int64, err error) {
	var stat syscall.Statfs_t
	err = syscall.Statfs(directory, &stat)
	blockBytes := uint64(stat.Bsize)
	return int64(stat.Bavail * blockBytes), int64(stat.Blocks * blockBytes), err
}
