package mcp

import (
	"context"
	"hash/crc32"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"toolgate/connectors"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

// The lists whose changes are reported, as indexes into listDigests.
const (
	toolList = iota
	promptList
	resourceList
	listCount
)

// listDigests has a checksum of each list as one caller receives it. Every process computes the same values.
type listDigests [listCount]uint32

// listDigester computes listDigests once for each config version and group of callers that the rules cannot distinguish.
type listDigester struct {
	tools   *toolsHandler
	permits *semaphore.Weighted // leaves processors for calls and listings

	mu     sync.Mutex
	caches map[ids.UUID]*digestCache // by company ID
}

// digestCache holds the digests of one company's callers, for one config version and until the rules' next time boundary.
type digestCache struct {
	version              int64
	createdAt, expiresAt time.Time
	selectsTokens        bool
	digests              sync.Map // digestKey to listDigests
}

type digestKey struct {
	caller                 policy.Caller
	isModern, supportsApps bool
}

func newListDigester(tools *toolsHandler) *listDigester {
	return &listDigester{tools: tools, permits: semaphore.NewWeighted(int64(max(1, runtime.GOMAXPROCS(0)/2))), caches: map[ids.UUID]*digestCache{}}
}

// getDigests returns the digests of the lists of r's caller in r.snapshot, and the time until which they are valid.
func (d *listDigester) getDigests(ctx context.Context, r request) (_ listDigests, expiresAt time.Time, err error) {
	cache := d.getCache(r.Actor.CompanyID, r.snapshot)
	if !r.gateway.AllowsAction(r.Actor.TokenID, gateway.ListAction) {
		return listDigests{}, cache.expiresAt, nil
	}
	key := digestKey{caller: r.snapshot.BuildCaller(r.Actor), isModern: r.isModern(), supportsApps: r.supportsApps()}
	if !cache.selectsTokens {
		key.caller.TokenID = ""
	}
	if digests, ok := cache.digests.Load(key); ok {
		return digests.(listDigests), cache.expiresAt, nil
	}
	if err := d.permits.Acquire(ctx, 1); err != nil {
		return listDigests{}, time.Time{}, err
	}
	defer d.permits.Release(1)
	return loadOrCompute(&cache.digests, key, func(digestKey) listDigests { return d.computeDigests(r, cache.createdAt) }), cache.expiresAt, nil
}

func (d *listDigester) getCache(companyID ids.UUID, snap *snapshot.Snapshot) *digestCache {
	d.mu.Lock()
	defer d.mu.Unlock()
	now, latest := time.Now(), d.caches[companyID]
	if latest != nil && latest.version == snap.Version && now.Before(latest.expiresAt) {
		return latest
	}
	cache := &digestCache{version: snap.Version, createdAt: now, expiresAt: snap.Engine.GetNextTimeBoundary(now), selectsTokens: snap.Engine.SelectsTokens()}
	if latest == nil || latest.version <= snap.Version {
		d.caches[companyID] = cache
	}
	return cache
}

func (d *listDigester) computeDigests(r request, now time.Time) listDigests {
	caller := r.snapshot.BuildCaller(r.Actor)
	var resourceInputs [][]byte // resources are listed live, so their digest covers what discovery saw and the rules that filter them
	for _, entry := range discovery.ListVisibleByKind(connectors.ResourcesEntry, r.snapshot, caller, now) {
		resourceInputs = append(resourceInputs, []byte(r.gateway.ToolNaming+entry.GatewayName), entry.Definition,
			r.snapshot.Engine.DescribeArgumentRules(&entry.Tool.Tool, caller, now))
	}
	return listDigests{
		toolList:     computeChecksum(d.tools.encodeToolList(r, discovery.ListVisible(r.snapshot, caller, now))),
		promptList:   computeChecksum(encodePromptList(r.exchange, discovery.ListVisibleByKind(connectors.PromptEntry, r.snapshot, caller, now))),
		resourceList: computeChecksum(resourceInputs),
	}
}

func computeChecksum(definitions [][]byte) (checksum uint32) {
	for _, definition := range definitions {
		checksum = crc32.Update(checksum, crc32.IEEETable, definition)
	}
	return checksum
}
