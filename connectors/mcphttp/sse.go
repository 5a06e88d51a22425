package mcphttp

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"strconv"
	"time"
)

var (
	errEventTooLarge = errors.New("the event exceeds the size limit")
	errEndpointEvent = errors.New("the stream has an endpoint event")
)

// eventReader parses server-sent events as specified by the HTML standard, in linear time.
type eventReader struct {
	reader        *bufio.Reader
	maxEventBytes int64 // applies to the data of one event
	// stopsAtEndpoint makes readEvent return the data of an endpoint event, with errEndpointEvent.
	stopsAtEndpoint bool

	lastID     string        // the ID of the last complete event, from which an interrupted stream resumes
	retryDelay time.Duration // the delay before resuming

	started bool
	afterCR bool
}

// reset switches to a new stream, and retains lastID and retryDelay.
func (r *eventReader) reset(stream io.Reader) {
	r.reader, r.started, r.afterCR = bufio.NewReaderSize(stream, 16<<10), false, false
}

// readEvent returns the data of the next non-empty message event. An incomplete event at the end of the stream is discarded.
func (r *eventReader) readEvent() ([]byte, error) {
	var data []byte
	id, isMessage, isEndpoint := r.lastID, true, false
	for {
		line, err := r.readLine()
		if err != nil {
			return nil, err
		}
		if len(line) == 0 {
			if r.lastID = id; isMessage && len(bytes.TrimSpace(data)) > 0 {
				return data, nil
			}
			if isEndpoint && r.stopsAtEndpoint {
				return data, errEndpointEvent
			}
			data, isMessage, isEndpoint = nil, true, false
			continue
		}
		field, value, _ := bytes.Cut(line, []byte(":"))
		value = bytes.TrimPrefix(value, []byte(" "))
		switch string(field) {
		case "data":
			if data == nil {
				data = line[len(line)-len(value):] // a subslice, so it is non-nil even if empty
			} else {
				data = append(append(data, '\n'), value...)
			}
			if int64(len(data)) > r.maxEventBytes {
				return nil, errEventTooLarge
			}
		case "event":
			isMessage, isEndpoint = len(value) == 0 || string(value) == "message", string(value) == "endpoint"
		case "id":
			id = string(value)
		case "retry":
			if ms, err := strconv.ParseUint(string(value), 10, 31); err == nil {
				r.retryDelay = time.Duration(ms) * time.Millisecond
			}
		}
	}
}

// readLine returns the next line as soon as it is terminated, without blocking to check whether an LF follows a CR.
func (r *eventReader) readLine() ([]byte, error) {
	var line bytes.Buffer
	for {
		if _, err := r.reader.Peek(1); err != nil {
			return nil, err
		}
		chunk, _ := r.reader.Peek(r.reader.Buffered()) // neither this nor Discard can fail on buffered bytes
		if r.afterCR && chunk[0] == '\n' {
			_, _ = r.reader.Discard(1)
			r.afterCR = false
			continue
		}
		part, _, _ := bytes.Cut(chunk, []byte("\n"))
		part, _, r.afterCR = bytes.Cut(part, []byte("\r"))
		if line.Write(part); int64(line.Len()) > r.maxEventBytes+int64(len("\uFEFFdata: ")) {
			return nil, errEventTooLarge
		}
		_, _ = r.reader.Discard(min(len(part)+1, len(chunk)))
		if len(part) == len(chunk) {
			continue
		}
		if !r.started {
			r.started = true
			return bytes.TrimPrefix(line.Bytes(), []byte("\uFEFF")), nil
		}
		return line.Bytes(), nil
	}
}
