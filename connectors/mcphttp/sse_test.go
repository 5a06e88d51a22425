package mcphttp

import (
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var eventsByStream = map[string][]string{
	"data: a\n\ndata:b\n\n":                             {"a", "b"},
	"data: a\r\ndata:  b\r\n\r\n":                       {"a\n b"},
	"data: a\r\rdata: b\r\n\n":                          {"a", "b"},
	"\uFEFFdata: a\n\n":                                 {"a"},
	": comment\n\nid: 1\ndata:\n\ndata\ndata: a\n\n":    {"\na"},
	"event: ping\ndata: a\n\nevent:message\ndata:b\n\n": {"b"},
	"retry: 5\ndata: a\n\ndata: unfinished\n":           {"a"},
}

func readEvents(stream io.Reader, limit int64) (events []string, err error) {
	r := eventReader{maxEventBytes: limit}
	r.reset(stream)
	for {
		data, err := r.readEvent()
		if err != nil {
			return events, err
		}
		events = append(events, string(data))
	}
}

func TestEventReader(t *testing.T) {
	for stream, expected := range eventsByStream {
		actual, err := readEvents(strings.NewReader(stream), 100)
		assert.ErrorIs(t, err, io.EOF)
		assert.Equal(t, expected, actual, "%q", stream)
	}
	for stream, expected := range map[string]error{
		"data: 12345\n\ndata: 12345\n\n": io.EOF, "data: 123456\n\n": errEventTooLarge,
		"data: 123\ndata: 456\n": errEventTooLarge, ":" + strings.Repeat("x", 100): errEventTooLarge,
	} {
		_, err := readEvents(strings.NewReader(stream), 5)
		assert.ErrorIs(t, err, expected, "%q", stream)
	}
}

func FuzzEventReader(f *testing.F) {
	for stream := range eventsByStream {
		f.Add(stream)
	}
	f.Fuzz(func(t *testing.T, stream string) {
		const limit = 20
		expected, expectedErr := readEvents(strings.NewReader(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(stream)), limit)
		for _, in := range []io.Reader{strings.NewReader(stream), iotest.OneByteReader(strings.NewReader(stream))} {
			actual, err := readEvents(in, limit)
			require.Equal(t, expected, actual, "events must not depend on line endings or chunking")
			require.Equal(t, expectedErr, err)
		}
		for _, data := range expected {
			require.LessOrEqual(t, len(data), limit)
		}
	})
}
