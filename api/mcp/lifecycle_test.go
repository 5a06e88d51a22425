package mcp

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/stretchr/testify/require"

	"toolgate/api/route"
)

// BenchmarkParseAndValidate measures the cost of a tools/call request before admission.
func BenchmarkParseAndValidate(b *testing.B) {
	for name, size := range map[string]int{"100B": 100, "1MiB": 1 << 20} {
		b.Run(name, func(b *testing.B) {
			c := &gin.Context{Request: httptest.NewRequest(http.MethodPost, "/", nil)}
			h := &Handler{Version: "test"}
			h.initMethods()
			x := &exchange{Request: &route.Request{Gin: c}}
			data := []byte(`{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"echo","arguments":{"text":"` + strings.Repeat("a", size) + `"}}}`)
			b.ReportAllocs()
			for b.Loop() {
				m, err := parseMessage(data)
				require.NoError(b, err)
				_, err = parseParams(m)
				require.NoError(b, err)
				require.True(b, h.lifecycle.validateWithSDK(request{exchange: x, message: m}).isValid)
			}
		})
	}
}
