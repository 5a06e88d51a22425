package limits

import (
	"net"
	"net/http"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
)

type fakeConn struct {
	net.Conn
	closed bool
}

func (c *fakeConn) Close() error {
	c.closed = true
	return nil
}

func TestLimiterClosesOnlyOldestIdleConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		onStateChange := NewIdleConnectionLimiter(2)
		newConn := func(states ...http.ConnState) *fakeConn {
			conn := &fakeConn{}
			for _, state := range states {
				onStateChange(conn, state)
			}
			return conn
		}
		active, disconnected := newConn(http.StateNew, http.StateActive), newConn(http.StateNew, http.StateClosed)
		reused, oldestIdle := newConn(http.StateNew), newConn(http.StateNew)
		onStateChange(reused, http.StateActive)
		onStateChange(reused, http.StateIdle)
		newest := newConn(http.StateNew)
		synctest.Wait()
		assert.True(t, oldestIdle.closed)
		assert.False(t, active.closed || disconnected.closed || reused.closed || newest.closed)
	})
}
