package mcp

import (
	"bytes"
	"encoding/json"
	"encoding/json/jsontext"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/stretchr/testify/require"

	"toolgate/api/route"
)

// FuzzMessage compares parseMessage with encoding/json v1.
func FuzzMessage(f *testing.F) {
	for _, seed := range []string{
		`{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a","arguments":{"n":9007199254740993}}}`,
		`{"jsonrpc":"2.0","id":"a\n\u0000","method":"ping","other":[]}`, `{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":-1e9}}`,
		`{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a","arguments":{"to":1,"t\u006f":2}}}`,
		`{"jsonrpc":"2.0","id":1,"method":"a","Method":"b","params":{"name":"a","Name":"b"}}`, `{"id":{},"method":7}`, `{"id":1,"params":`,
		`{"jsonrpc":"2.0","id":null,"method":"ping"}`, "{\"id\":\"\xff\"}", `{"id":"\ud800"}`, `{"id":12`, `null`, `[]`, ``, `{} {}`,
	} {
		f.Add([]byte(seed))
	}
	h := &Handler{Log: slog.Default()}
	x := &exchange{Request: &route.Request{Gin: &gin.Context{Request: httptest.NewRequest(http.MethodPost, "/", nil)}}}
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := parseMessage(data)
		var p params
		if err == nil {
			p, err = parseParams(m)
		}
		if err != nil {
			response := h.newErrorReply(x, m.ID, err)
			require.Equal(t, http.StatusBadRequest, response.status)
			require.True(t, jsontext.Value(bytes.Join(response.parts, nil)).IsValid(), "an error response must be valid JSON for any ID")
			return
		}
		require.True(t, jsontext.Value(data).IsValid(), "duplicate keys and invalid UTF-8 must be rejected")
		rawMembers := decodeMembers(t, data)
		require.Equal(t, decodeString(t, rawMembers["method"]), m.Method)
		require.Equal(t, decodeString(t, decodeMembers(t, rawMembers["params"])["name"]), p.Name)
		require.Equal(t, string(decodeMembers(t, rawMembers["params"])["arguments"]), string(p.Arguments), "arguments must be byte-identical")
		if len(m.ID) > 0 {
			require.Equal(t, rawMembers["id"], decodeMembers(t, bytes.Join(request{message: m}.newResultReply([]byte(`{}`)).parts, nil))["id"])
		}
	})
}

func decodeMembers(t *testing.T, object []byte) (decoded map[string]json.RawMessage) {
	if object != nil {
		require.NoError(t, json.Unmarshal(object, &decoded))
	}
	return decoded
}

func decodeString(t *testing.T, quoted []byte) (decoded string) {
	if quoted != nil {
		require.NoError(t, json.Unmarshal(quoted, &decoded))
	}
	return decoded
}
