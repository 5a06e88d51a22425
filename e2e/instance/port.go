package instance

import (
	"math/rand/v2"
	"net"
	"strconv"
	"sync/atomic"
)

// The ports are below the ephemeral range, so that the system does not assign one while its server is stopped.
const firstPort, portCount = 20_000, 10_000

var (
	portOffset     = rand.Int64N(portCount) // separates concurrent test processes
	triedPortCount atomic.Int64
)

// FindFreePort returns an unused port for a server that must restart at the same address.
// Successive calls return different ports, even if the earlier ones are not yet bound.
func FindFreePort() (port string, err error) {
	for range 100 {
		port = strconv.FormatInt(firstPort+(portOffset+triedPortCount.Add(1))%portCount, 10)
		var listener net.Listener
		if listener, err = net.Listen("tcp", "127.0.0.1:"+port); err == nil {
			return port, listener.Close()
		}
	}
	return "", err
}
