package mcpstdio

import (
	"bytes"
	"log/slog"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestOutputAfterFirstCallIsNotLoggedAtDefaultLevel(t *testing.T) {
	var log strings.Builder
	s := &session{output: newOutputLog(slog.New(slog.NewTextHandler(&log, nil)), []string{"injected-secret"})}
	s.readMessages(strings.NewReader("listening with injected-secret\n"), maxOutputLineBytes)
	s.output.isPrivate.Store(true)
	s.readMessages(strings.NewReader("received call-argument\n"+`{"id": 7, "result": "call-result", "result": 1}`+"\n"), maxOutputLineBytes)

	assert.Contains(t, log.String(), "listening with")
	assert.NotRegexp(t, "injected-secret|call-argument|call-result", log.String())
}

func TestOversizedLineRetainsOnlyPrefixAndSuffix(t *testing.T) {
	const maxBytes = 100_000
	atLimit, overLimit := strings.Repeat("a", maxBytes), "<"+strings.Repeat("b", 3*maxBytes)+">"
	var actualLines []string
	for line, isComplete := range iterateLines(iotest.HalfReader(strings.NewReader("one\r\n\n"+atLimit+"\n"+overLimit+"\nlast")), maxBytes) {
		if !isComplete {
			assert.LessOrEqual(t, len(line), 2*retainedEndBytes)
			line = bytes.ReplaceAll(line, []byte("b"), nil)
		}
		actualLines = append(actualLines, string(line))
	}
	assert.Equal(t, []string{"one", atLimit, "<>", "last"}, actualLines)
}

func TestExtractResponseIDIgnoresNestedIDs(t *testing.T) {
	for line, expected := range map[string]int64{
		`{"jsonrpc":"2.0","id":7,"result":{"id":8}}`:       7,
		`{"id": "7", "jsonrpc": "2.0", "result": {`:        7,
		`{"result":{"id":8},"jsonrpc":"2.0","id":7}`:       7,
		`{"result":{"id":8}, "id": 7, "jsonrpc": "2.0"}`:   7,
		`{"method":"log","params":{"id":8}}`:               0,
		`{"method":"log","params":"a text with \"id\":8}"`: 0,
		`received a request {"id":8}`:                      0,
	} {
		assert.Equal(t, expected, extractResponseID([]byte(line)), line)
	}
}

func TestBackoffDoublesUpToMaximum(t *testing.T) {
	for failureCount, expected := range map[int]time.Duration{1: time.Second, 2: 2 * time.Second, 6: 32 * time.Second, 7: time.Minute, 1000: time.Minute} {
		assert.Equal(t, expected, computeBackoff(failureCount))
	}
}
