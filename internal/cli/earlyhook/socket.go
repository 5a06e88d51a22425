package earlyhook

import (
	"errors"
	"io"
	"os"
	"strconv"
	"syscall"
	"time"
)

const (
	httpPrefix       = "http://"
	maxResponseBytes = 1 << 20
	// connectPollInterval is the wait between two checks of a pending connection. On Linux, a loopback connection completes immediately.
	connectPollInterval = 200 * time.Microsecond
)

// parseLoopbackPort returns the port of url, if it is http://127.0.0.1:PORT or http://localhost:PORT.
func parseLoopbackPort(url string) (port int, isLoopback bool) {
	for _, prefix := range []string{httpPrefix + "127.0.0.1:", httpPrefix + "localhost:"} {
		if hasPrefix(url, prefix) {
			parsed, err := strconv.ParseUint(url[len(prefix):], 10, 16)
			return int(parsed), err == nil
		}
	}
	return 0, false
}

// exchange writes request to port on 127.0.0.1, and returns the response. It returns neither a response nor an error if it cannot connect,
// so that package cli makes the request with net/http, which also tries ::1.
func exchange(port int, request []byte, deadline time.Time) ([]byte, error) {
	descriptor, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	if err != nil {
		return nil, err
	}
	if err := syscall.SetNonblock(descriptor, true); err != nil {
		return nil, err
	}
	isConnected := connectLoopback(descriptor, port, deadline)
	socket := os.NewFile(uintptr(descriptor), "socket")
	defer func() { _ = socket.Close() }()
	if !isConnected {
		return nil, nil
	}
	if err := socket.SetDeadline(deadline); err != nil {
		return nil, err
	}
	_, _ = socket.Write(request) // the server may reject the request before it has read it, and the read reports any other failure
	response, err := io.ReadAll(io.LimitReader(socket, maxResponseBytes))
	if len(response) == 0 && err == nil {
		err = io.ErrUnexpectedEOF
	}
	return response, err
}

func connectLoopback(descriptor, port int, deadline time.Time) (isConnected bool) {
	address := &syscall.SockaddrInet4{Port: port, Addr: [4]byte{127, 0, 0, 1}}
	for time.Now().Before(deadline) {
		switch err := syscall.Connect(descriptor, address); {
		case errors.Is(err, syscall.EINPROGRESS), errors.Is(err, syscall.EINTR):
		case errors.Is(err, syscall.EALREADY):
			time.Sleep(connectPollInterval)
		default:
			return err == nil || errors.Is(err, syscall.EISCONN)
		}
	}
	return false
}
