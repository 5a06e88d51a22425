package term

import (
	"bufio"
	"encoding/json/v2"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"toolgate/internal/platform/redact"
)

func TestEscapeReplacesControlAndInvisibleCharacters(t *testing.T) {
	assert.Equal(t, `é 日本 \x1b[2J\r\n\u009b\u202e\u00a0\u3164\U000e0041`+"\ufffd", Escape("é 日本 \x1b[2J\r\n\u009b\u202e\u00a0\u3164\U000e0041\x9b"))
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.String().Draw(t, "text")
		var decoded string
		require.NoError(t, json.Unmarshal([]byte(FormatIndentedJSON(text)), &decoded))
		require.Equal(t, text, decoded)
		output := FormatIndentedJSON(text) + Escape(text+string(rapid.SliceOf(rapid.Byte()).Draw(t, "bytes")))
		require.True(t, utf8.ValidString(output) && !strings.ContainsFunc(output, redact.IsInvisible), "%+q", output)
	})
}

func TestPrintTableTruncatesToTerminalWidth(t *testing.T) {
	var out strings.Builder
	(&Writer{dest: &out, columns: 30}).PrintTable([]Row{{"日本", strings.Repeat("long ", 9)}, {"a", "b\nc"}})
	assert.Equal(t, "日本  long long long long lon…\na     b\\nc\n", out.String())
}

func TestReadFileDecodesUTF16AndRejectsInvalidUTF8(t *testing.T) {
	readStdin := func(input string) (string, error) {
		return (&Terminal{stdin: bufio.NewReader(strings.NewReader(input))}).ReadFile(t.Context(), "-")
	}
	text, err := readStdin("\xff\xfea\x00\xe9\x00")
	require.NoError(t, err)
	assert.Equal(t, "aé", text)

	_, err = readStdin("a\nb\xe9c\n")
	require.ErrorAs(t, err, new(InvalidFileError))
	assert.ErrorContains(t, err, "-:2: invalid UTF-8")
}
