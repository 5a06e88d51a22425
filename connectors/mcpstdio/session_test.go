package mcpstdio

import (
	"fmt"
	"io"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/connectors/mcpwire"
	"toolgate/internal/platform/limits"
)

func TestReadBlocksAtResponseByteLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const callCount, byteCount = 5, 4 * limits.SmallPayloadBytes
		stdin, err := os.Create(t.TempDir() + "/stdin")
		require.NoError(t, err)
		stdout, server := io.Pipe()
		defer func() { _, _ = stdin.Close(), server.Close() }()
		s := &session{stdin: stdin, writeLock: make(chan struct{}, 1)}
		go s.readMessages(stdout, 2*byteCount)

		var limiter limits.ResponseByteLimiter
		var written, received atomic.Int64
		var requestIDs []int64
		committed := make(chan struct{})
		for range callCount {
			r := mcpwire.NewCallToolRequest(t.Context(), "", connectors.Call{Tool: "get_big"})
			requestIDs = append(requestIDs, r.ID)
			go func() {
				ctx, release := limiter.WithMeter(t.Context(), limits.Limits{BufferedBytes: byteCount, ResultBytes: 2 * byteCount})
				defer release()
				response, err := s.sendRequest(ctx, r, nil)
				assert.NoError(t, err)
				assert.Equal(t, byteCount+len(`""`), len(response.Result))
				received.Add(1)
				<-committed
			}()
		}
		synctest.Wait()
		go func() {
			for _, id := range requestIDs {
				_, _ = fmt.Fprintf(server, `{"id":%d,"result":"%s"}`+"\n", id, strings.Repeat("x", byteCount))
				written.Add(1)
			}
		}()

		synctest.Wait()
		assert.Equal(t, []int64{2, 3}, []int64{received.Load(), written.Load()}, "one response is within the limit, one may exceed it, and the third blocks")
		close(committed)
		synctest.Wait()
		assert.EqualValues(t, callCount, received.Load())
	})
}
