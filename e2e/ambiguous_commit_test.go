package e2e

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// commitAckDropper is a TCP proxy between a server and PostgreSQL. The next statement that contains trigger
// commits, and the proxy closes the connection instead of forwarding the response.
type commitAckDropper struct {
	url     string
	trigger atomic.Pointer[[]byte]
}

func newCommitAckDropper(t *testing.T, databaseURL string) *commitAckDropper {
	database, err := pgconn.ParseConfig(databaseURL)
	require.NoError(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	proxy := &commitAckDropper{url: fmt.Sprintf("postgres://%s:%s@%s/%s?sslmode=disable", database.User, database.Password, listener.Addr(), database.Database)}
	network, address := pgconn.NetworkAddress(database.Host, database.Port)
	go func() {
		for clientConn, err := listener.Accept(); err == nil; clientConn, err = listener.Accept() {
			databaseConn, err := net.Dial(network, address)
			if assert.NoError(t, err) {
				proxy.proxyConnection(clientConn, databaseConn)
			}
		}
	}()
	return proxy
}

func (dropper *commitAckDropper) proxyConnection(clientConn, databaseConn net.Conn) {
	var isTriggered atomic.Bool
	go copyFiltered(clientConn, databaseConn, func(chunk []byte) []byte {
		if trigger := dropper.trigger.Load(); trigger != nil && bytes.Contains(chunk, *trigger) && dropper.trigger.CompareAndSwap(trigger, nil) {
			isTriggered.Store(true)
		}
		return chunk
	})
	go copyFiltered(databaseConn, clientConn, func(chunk []byte) []byte {
		const readyForQuery = "Z\x00\x00\x00\x05I" // the ReadyForQuery message, with no open transaction
		if !isTriggered.Load() {
			return chunk
		} else if bytes.HasSuffix(chunk, []byte(readyForQuery)) {
			_ = clientConn.Close()
		}
		return nil
	})
}

func copyFiltered(source io.Reader, destination io.WriteCloser, filter func([]byte) []byte) {
	defer func() { _ = destination.Close() }()
	buffer := make([]byte, 64<<10)
	for byteCount, err := source.Read(buffer); err == nil; byteCount, err = source.Read(buffer) {
		_, _ = destination.Write(filter(buffer[:byteCount])) // the copy in the other direction detects a closed connection
	}
}

func TestAmbiguousCommitSendsCallOnce(t *testing.T) {
	t.Parallel()
	cluster := newCluster(t)
	proxy := newCommitAckDropper(t, cluster.services.readServices(t).DatabaseURL)
	cluster.env = append(cluster.env, "TOOLGATE_DATABASE_URL="+proxy.url)
	c, wiki := cluster.startNode(t, "serve").createCompany(t), newFakeUpstream(t, nil)
	c.connectHTTP("wiki", wiki, "")
	c.allowAllTools()

	// The admission is the first statement that contains the tool name. The claim and the completion contain their audit actions.
	for i, trigger := range []string{"wiki.write", "tool_gateway.call_allowed", "tool_gateway.call_completed"} {
		proxy.trigger.Store(new([]byte(trigger)))
		caller, arguments := c.createAgent().withIdempotencyKey("once"), wiki.formatWrite(`"the admitted arguments"`)
		if i == 0 {
			caller.invoke("wiki.write", arguments).requireStatus(http.StatusGatewayTimeout).requireField("error.code", "acceptance_unknown")
		}
		caller.waitForSingleResult(caller.invoke("wiki.write", arguments).requireAccepted("allow")).requireField("status", "succeeded")
		assert.Nil(t, proxy.trigger.Load(), "no commit response was dropped for %s", trigger)
		assert.Len(t, wiki.listRequests(), i+1, trigger)
	}
}
