package mcpwire

import (
	"bytes"
	"encoding/json"
	"encoding/json/jsontext"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/internal/platform/jsonapi"
)

func TestEncodePreservesArgumentsOnOneLine(t *testing.T) {
	for input, expected := range map[string]string{
		``: `{}`, `{"n": 9007199254740993, "s": "\u0061\n"}`: `{"n": 9007199254740993, "s": "\u0061\n"}`,
		"{\n\"n\": 1.0}": `{"n":1.0}`, "{\r\"s\": \"a b\"}": `{"s":"a b"}`,
	} {
		r := NewCallToolRequest(t.Context(), "2025-11-25", connectors.Call{Tool: "echo", Arguments: jsontext.Value(input)})
		require.Equal(t, fmt.Sprintf(`{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":{"name":"echo","arguments":%s}}`, r.ID, expected), string(r.Encode()))
	}
}

// FuzzParse compares ParseMessages with encoding/json v1.
func FuzzParse(f *testing.F) {
	for _, seed := range []string{
		`{"jsonrpc":"2.0","id":7,"result":{"n":9007199254740993, "b":1.0}}`, `[{"id":"7","result":null},{"id":77,"result":1},null]`,
		`{"id":null,"error":{"code":-32700,"message":"no","data":[1]}}`, `{"id":"a","method":"ping"}`, `{"id":7,"method":"roots/list"}`,
		`{"id":7,"result":{"a":1,"a":2}}`, `{"id":7,"result":"cut \ud83d"}`, "{\"id\":7,\"result\":{\"\xff\":1,\"\xfe\":2}}",
		`{"method":"notifications/progress","params":{"progressToken":"7","progress":1e999}}`, `{"ID":7,"Result":1}`, `ping`, `[]`, ``,
		"{\"result\" :\r\n {\"isError\": 1, \"content\": null} , \"id\": 7}",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		messages, err := ParseMessages(bytes.Clone(data))
		if err != nil {
			return
		}
		list := data
		if jsontext.Value(data).Kind() != '[' {
			list = []byte("[" + string(data) + "]")
		}
		var rawMessages []map[string]json.RawMessage
		require.NoError(t, json.Unmarshal(list, &rawMessages))
		require.Len(t, messages, len(rawMessages))
		for i, m := range messages {
			require.True(t, m.Result == nil || m.Result.IsValid(), "a result must have no duplicate key or invalid UTF-8")
			if jsontext.Value(data).IsValid() {
				require.Equal(t, string(rawMessages[i]["result"]), string(m.Result), "a result must be byte-identical")
			}
			if id := string(rawMessages[i]["id"]); m.IsResponseTo(7) && m.Error == nil && jsontext.Value(data).IsValid() {
				require.Regexp(t, `^(7|"0*7")$`, id, "a result must match the request ID")
			}
			if reply, isRequest := m.BuildReply(); isRequest {
				require.True(t, jsontext.Value(reply).IsValid())
			}
			if m.Error != nil {
				require.True(t, m.Error.ToFailure().Details.IsValid())
			}
			if progress, id := m.ParseProgress(); id != 0 {
				require.True(t, jsonapi.MustMarshal(progress).IsValid())
			}
		}
	})
}
