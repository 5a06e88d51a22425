package main

import (
	"flag"
	"log"
	"strconv"
	"strings"
	"time"
)

var (
	peerURL         = flag.String("peer-url", "", "MCP `URL` of another gateway, in front of the same -upstream")
	peerToken       = flag.String("peer-token", "", "its bearer `token`")
	peerTool        = flag.String("peer-tool", "", "its `name` for the echo tool")
	peerPIDs        = flag.String("peer-pids", "", "comma-separated `IDs` of its processes and its database's, for CPU and memory")
	sustainDuration = flag.Duration("sustain", 2*time.Minute, "duration of the uninterrupted run of the peer and of Toolgate")
)

// peerWarmUpDuration is long enough for a peer's just-in-time compiler to optimize.
const peerWarmUpDuration = 25 * time.Second

// benchmarkPeer compares a call through a Toolgate gateway with the same call through another product.
func benchmarkPeer(b *bench) {
	if *peerURL == "" {
		log.Print("  skipped: -peer-url is not set")
		return
	}
	toolgate, peerClient := b.startServer().newReferenceTarget("MCP call, Toolgate"), newMCPClient(*peerURL, *peerToken)
	peer := loadTarget{name: "MCP call, peer", call: func(n int64) { peerClient.callEcho(*peerTool, n, 100) }}
	for pid := range strings.FieldsFuncSeq(*peerPIDs, func(r rune) bool { return r == ',' }) {
		peer.pids = append(peer.pids, mustGet(strconv.Atoi(pid)))
	}
	addPeerComparison := func(rows ...row) {
		b.addRows(rows[0])
		b.addRows(rows[1].withNote("%.1fx the peer's rate, 1/%.1f of its median", rows[1].perSecond/rows[0].perSecond, float64(rows[0].p50)/float64(rows[1].p50)))
	}
	warmUp(peer, 32, peerWarmUpDuration)
	warmUp(toolgate, 32, peerWarmUpDuration)
	addPeerComparison(compareTargets(32, peer, toolgate)...)
	addPeerComparison(compareTargets(1, peer, toolgate)...)
	// Uninterrupted runs follow, because in interleaved rounds one product's deferred work would run during the other's round.
	measureSustained := func(target loadTarget) row {
		var stats loadStats
		stats.runRound(target, 32, *sustainDuration)
		return stats.toRow(target.name+", for "+sustainDuration.String(), 32)
	}
	addPeerComparison(measureSustained(peer), measureSustained(toolgate))
}
