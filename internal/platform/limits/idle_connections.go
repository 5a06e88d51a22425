package limits

import (
	"container/list"
	"net"
	"net/http"
	"sync"
)

// MaxIdleConnections is the maximum number of a server's connections without an open request.
const MaxIdleConnections = 10_000

// NewIdleConnectionLimiter returns an http.Server.ConnState hook. If more than maxIdle connections have yet to send request headers,
// it closes the oldest, so clients that send nothing can exhaust neither memory nor the connections of other clients.
func NewIdleConnectionLimiter(maxIdle int) func(net.Conn, http.ConnState) {
	var mu sync.Mutex
	idle, elements := list.New(), map[net.Conn]*list.Element{}
	remove := func(conn net.Conn) {
		if element := elements[conn]; element != nil {
			idle.Remove(element)
			delete(elements, conn)
		}
	}
	return func(conn net.Conn, state http.ConnState) {
		mu.Lock()
		defer mu.Unlock()
		remove(conn)
		if state == http.StateNew || state == http.StateIdle {
			elements[conn] = idle.PushBack(conn)
		}
		if idle.Len() > maxIdle {
			oldest := idle.Front().Value.(net.Conn)
			remove(oldest)
			go func() { _ = oldest.Close() }() // closing a TLS connection writes an alert, which can block
		}
	}
}
