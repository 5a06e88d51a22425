package embedded

import (
	"log/slog"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.temporal.io/server/common/dynamicconfig"
	"go.temporal.io/server/common/headers"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	"toolgate/internal/embedded/faststore"
	"toolgate/internal/embedded/serverversion"
	"toolgate/internal/platform/temporalconn"
)

const (
	// historyShards cannot change after a data directory is created.
	historyShards = 1
	// poolSize is the number of connections from each service to each database.
	poolSize = 4
)

// buildDynamicConfig tunes Temporal for one small machine, because its defaults target a large cluster.
// No setting changes which rows are written, or when they are flushed.
func buildDynamicConfig(useFastPaths bool) dynamicconfig.Client {
	config := dynamicconfig.StaticClient{}
	set := func(setting dynamicconfig.GenericSetting, value any) {
		// With a plain value, StaticClient would allocate this slice on every read.
		config[setting.Key()] = []dynamicconfig.ConstrainedValue{{Value: value}}
	}

	set(dynamicconfig.EnableServerVersionCheck, false) // the check sends requests to an external service
	set(dynamicconfig.EnableEagerWorkflowStart, true)

	// Each shard polls its queues at most this many times per second, so under load it reads tasks in batches.
	// The transfer rate bounds the latency of a signal, and the timer rate that of a timer.
	set(dynamicconfig.TransferProcessorMaxPollRPS, 50)
	set(dynamicconfig.TimerProcessorMaxPollRPS, 5)
	set(dynamicconfig.VisibilityProcessorMaxPollRPS, 4)
	set(dynamicconfig.VisibilityTaskBatchSize, 500) // a smaller batch would limit throughput at that poll rate

	// A queue retains completed tasks until a checkpoint, and may sort all of them for each new task, so the default interval of 30 s
	// reduces a loaded server's throughput by a third. Moving task groups is for fairness between namespaces, and there is only one.
	set(dynamicconfig.TransferProcessorUpdateAckInterval, 3*time.Second)
	set(dynamicconfig.VisibilityProcessorUpdateAckInterval, 3*time.Second)
	set(dynamicconfig.QueueMoveGroupTaskCountBase, 0)

	if useFastPaths {
		// Higher concurrency lets more writes share each of faststore's commits.
		set(dynamicconfig.ShardIOConcurrency, 256)
		set(dynamicconfig.VisibilityProcessorSchedulerWorkerCount, 128)
	} else {
		// A write that times out while it waits for a connection makes the shard reload.
		set(dynamicconfig.ShardIOConcurrency, poolSize-1)
		set(dynamicconfig.VisibilityProcessorSchedulerWorkerCount, poolSize)
	}

	// A completed workflow is needed only until its close tasks have run, so the cache is sized
	// for the last few seconds of a loaded server, at two entries per call.
	set(dynamicconfig.HistoryCacheHostLevelMaxSize, 2048)
	set(dynamicconfig.HistoryCacheTTL, time.Minute)
	evict := dynamicconfig.DefaultHistoryCacheBackgroundEvictSettings
	evict.Enabled, evict.LoopInterval = true, 10*time.Second
	set(dynamicconfig.HistoryCacheBackgroundEvict, evict)

	// Additional workers would only wait for database connections.
	set(dynamicconfig.TransferProcessorSchedulerWorkerCount, 32)
	set(dynamicconfig.TimerProcessorSchedulerWorkerCount, 16)
	set(dynamicconfig.MemoryTimerProcessorSchedulerWorkerCount, 4)

	// With one partition, a task is matched to a poller without being forwarded.
	set(dynamicconfig.MatchingNumTaskqueueReadPartitions, 1)
	set(dynamicconfig.MatchingNumTaskqueueWritePartitions, 1)
	// A stopped worker's polls are canceled immediately, so they do not delay the server's shutdown.
	set(dynamicconfig.EnableCancelWorkerPollsOnShutdown, true)

	// These measure health for a cluster's load balancing.
	set(dynamicconfig.PersistenceHealthSignalMetricsEnabled, false)
	set(dynamicconfig.PersistenceHealthSignalAggregationEnabled, false)
	set(dynamicconfig.HistoryHealthSignalMetricsEnabled, false)

	// Toolgate does not use Temporal's external payload storage, so no event need be searched for it.
	set(dynamicconfig.ExternalPayloadsEnabled, false)

	// Toolgate's child workflows use the abandon parent-close policy, and the scanners run one short job every twelve hours.
	set(dynamicconfig.EnableParentClosePolicyWorker, false)
	set(dynamicconfig.WorkerScannerMaxConcurrentActivityTaskPollers, 1)
	set(dynamicconfig.WorkerScannerMaxConcurrentWorkflowTaskPollers, 2)
	return config
}

// shouldUseFastPaths reports whether to use faststore and inprocess, which depend on Temporal's internals.
func shouldUseFastPaths(isDisabled bool, log *slog.Logger) bool {
	switch {
	case isDisabled:
		log.Info("Temporal's fast paths are off", "flag", "--disable-temporal-fast-paths")
		return false
	case !serverversion.SupportsFastPaths(headers.ServerVersion):
		log.Warn("Temporal's fast paths are off, because they were not tested with this server version", "version", headers.ServerVersion)
		return false
	default:
		return true
	}
}

func listFastPathMetrics(useFastPaths bool) []prometheus.Collector {
	enabled := prometheus.NewGauge(prometheus.GaugeOpts{
		Name: "toolgate_temporal_fast_paths_enabled", Help: "Whether the embedded Temporal uses its fast paths.",
		ConstLabels: prometheus.Labels{"server_version": headers.ServerVersion},
	})
	if useFastPaths {
		enabled.Set(1)
	}
	return []prometheus.Collector{enabled, faststore.Fallbacks}
}

// The gRPC codec is the only extension point that runs while a request goroutine's stack is still shallow.
func init() {
	encoding.RegisterCodecV2(stackGrowingCodec{encoding.GetCodecV2(protocodec.Name)})
}

type stackGrowingCodec struct{ encoding.CodecV2 }

func (c stackGrowingCodec) Unmarshal(data mem.BufferSlice, v any) error {
	if message, ok := v.(proto.Message); ok && strings.HasSuffix(string(proto.MessageName(message)), "Request") {
		temporalconn.GrowStack()
	}
	return c.CodecV2.Unmarshal(data, v)
}
