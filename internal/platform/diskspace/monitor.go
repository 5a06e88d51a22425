// Package diskspace stops the admission of calls before the database's disk fills, and resumes it when space is freed.
package diskspace

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/prometheus/client_golang/prometheus"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
)

// pollInterval is short because calls with large payloads can write tens of megabytes in a second.
const pollInterval = 250 * time.Millisecond

// ErrFull rejects a request because the database's disk is full.
var ErrFull = apierror.New(apierror.KindUnavailable, "disk_full",
	"The database's disk is full, so this request was not accepted. Retry after an operator has freed space.").WithRetryAfter(5 * time.Second)

// Monitor tracks the free space of the database's file system, and PostgreSQL's disk-full errors.
// A nil Monitor always reports Sufficient.
type Monitor struct {
	directory    string // empty if the file system is not mounted on this machine
	minFreeBytes int64  // 0 for the default
	log          *slog.Logger

	lastSample     atomic.Pointer[sample]
	hasWriteFailed atomic.Bool // from a disk-full error until a probe write succeeds
}

// NewMonitor returns a monitor of the file system that holds directory. With an empty directory, it relies on
// disk-full errors alone. A minFreeBytes of 0 selects a default from the file system's size.
func NewMonitor(directory string, minFreeBytes int64, log *slog.Logger) (*Monitor, error) {
	m := &Monitor{directory: directory, minFreeBytes: minFreeBytes, log: log}
	m.lastSample.Store(&sample{})
	if err := m.updateSample(); err != nil {
		return nil, fmt.Errorf("read the free space of %s: %w", directory, err)
	}
	return m, nil
}

// GetLevel returns the current level, without I/O.
func (m *Monitor) GetLevel() Level {
	switch {
	case m == nil:
		return Sufficient
	case m.hasWriteFailed.Load():
		return Full
	default:
		return m.lastSample.Load().level
	}
}

// CheckNotFull is the health check that fails while calls are rejected.
func (m *Monitor) CheckNotFull(context.Context) error {
	if m.GetLevel() == Full {
		return errors.New("the database's disk is full")
	}
	return nil
}

// CheckNotLow is the health check that warns before calls are rejected.
func (m *Monitor) CheckNotLow(context.Context) error {
	if m.GetLevel() == Low {
		return errors.New("the database's disk is nearly full")
	}
	return nil
}

// Run updates the level until ctx is canceled. It logs each change, and calls onLevelIncrease, which must not block, when the level rises.
func (m *Monitor) Run(ctx context.Context, pool *pgxpool.Pool, onLevelIncrease func()) {
	var probedAt time.Time
	for previous, ticks := Sufficient, time.Tick(pollInterval); ; {
		if level := m.GetLevel(); level != previous {
			m.logLevel(level)
			if level > previous {
				onLevelIncrease()
			}
			previous = level
		}
		if m.hasWriteFailed.Load() && time.Since(probedAt) >= probeInterval {
			m.probeWrite(ctx, pool)
			probedAt = time.Now()
		}
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		if err := m.updateSample(); err != nil {
			m.log.Debug("free disk space not read; keeping the last value", "directory", m.directory, "error", err)
		}
	}
}

func (m *Monitor) updateSample() error {
	if m.directory == "" {
		return nil
	}
	freeBytes, totalBytes, err := readFileSystem(m.directory)
	if err == nil {
		m.lastSample.Store(new(newSample(freeBytes, totalBytes, m.minFreeBytes, m.lastSample.Load().level)))
	}
	return err
}

func (m *Monitor) logLevel(level Level) {
	log := m.log.With("write_failed", m.hasWriteFailed.Load())
	if s := m.lastSample.Load(); s.isKnown() {
		log = log.With("directory", m.directory, "free_bytes", s.freeBytes, "min_free_bytes", s.minFreeBytes)
	}
	switch level {
	case Full:
		log.Error("disk is full; new calls are rejected until space is freed")
	case Low:
		log.Warn("disk space is low; new calls will be rejected below min_free_bytes")
	case Sufficient:
		log.Info("disk space is sufficient again")
	}
}

const (
	diskFullState = "53100"
	probeInterval = time.Second
	probeTimeout  = 10 * time.Second
	// probeSQL allocates 8 MB in a new file. A small write would prove nothing, since it can fit into an existing page.
	probeSQL = `CREATE UNLOGGED TABLE disk_space_probe AS SELECT repeat('x', 1000) FROM generate_series(1, 8000)`
)

// IsFullError reports whether PostgreSQL rejected a statement for lack of disk space.
func IsFullError(err error) bool { return db.GetSQLState(err) == diskFullState }

// ObserveError sets the level to Full if err is a disk-full error.
func (m *Monitor) ObserveError(err error) {
	if IsFullError(err) {
		m.hasWriteFailed.Store(true)
	}
}

// probeWrite clears hasWriteFailed once a write succeeds. It also does so if the role may not run probeSQL,
// in which case the next call's write detects a full disk.
func (m *Monitor) probeWrite(ctx context.Context, pool *pgxpool.Pool) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	tx, err := pool.Begin(ctx)
	if err != nil {
		return
	}
	_, err = tx.Exec(ctx, probeSQL)
	if tx.Rollback(ctx) == nil && !db.IsUnavailable(err) {
		m.hasWriteFailed.Store(false)
	}
}

var (
	levelDesc   = prometheus.NewDesc("toolgate_disk_level", "The database's disk: 0 sufficient, 1 low, 2 full and calls are rejected.", nil, nil)
	freeDesc    = prometheus.NewDesc("toolgate_disk_free_bytes", "Free space on the database's file system.", nil, nil)
	sizeDesc    = prometheus.NewDesc("toolgate_disk_size_bytes", "Size of the database's file system.", nil, nil)
	minFreeDesc = prometheus.NewDesc("toolgate_disk_min_free_bytes", "Free space below which new calls are rejected.", nil, nil)
)

// Describe implements prometheus.Collector.
func (m *Monitor) Describe(descriptions chan<- *prometheus.Desc) {
	prometheus.DescribeByCollect(m, descriptions)
}

// Collect implements prometheus.Collector.
func (m *Monitor) Collect(metrics chan<- prometheus.Metric) {
	values := map[*prometheus.Desc]int64{levelDesc: int64(m.GetLevel())}
	if s := m.lastSample.Load(); s.isKnown() {
		values[freeDesc], values[sizeDesc], values[minFreeDesc] = s.freeBytes, s.totalBytes, s.minFreeBytes
	}
	for desc, value := range values {
		metrics <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value))
	}
}
