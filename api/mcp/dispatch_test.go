package mcp

import (
	"bytes"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/stretchr/testify/assert"

	"toolgate/api/route"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/policy"
)

// The handler has no services, so a message that reached the tools or tasks handler would panic.
func TestDispatchServesLifecycleAndRejectsInvalidRequests(t *testing.T) {
	h := &Handler{Version: "test", Log: slog.Default()}
	h.initMethods()
	for members, expected := range map[string]struct {
		status int
		body   string
	}{
		`"id":1,"method":"ping"`: {http.StatusOK, `"result":{}`},
		`"id":1,"method":"initialize","params":{"protocolVersion":"2024-11-05"}`: {http.StatusOK, `"protocolVersion":"2025-03-26"`},
		`"method":"notifications/initialized"`:                                   {http.StatusAccepted, ``},
		`"method":"ping"`:                                                        {http.StatusNotFound, `method_not_found`},
		`"id":1,"method":"notifications/cancelled"`:                              {http.StatusNotFound, `method_not_found`},
		`"id":1,"method":"tasks/get"`:                                            {http.StatusNotFound, `method_not_found`},
		`"id":1,"method":"unknown/method"`:                                       {http.StatusNotFound, `method_not_found`},
		`"method":"tools/call","params":{"name":"echo"}`:                         {http.StatusBadRequest, `needs an id`},
		`"id":1,"method":"tools/call","params":{}`:                               {http.StatusBadRequest, `params.name is required`},
		`"id":1,"method":"tools/list","params":{"cursor":1}`:                     {http.StatusBadRequest, `invalid_params`},
	} {
		x := &exchange{Request: &route.Request{Gin: &gin.Context{Request: httptest.NewRequest(http.MethodPost, "/", nil)}}}
		x.gateway, x.snapshot = &gateway.Compiled{}, &snapshot.Snapshot{Engine: policy.Compile(policy.Rules{}), Catalog: &catalog.Catalog{}}
		response := h.handleMessage(x, []byte(`{"jsonrpc":"2.0",`+members+`}`))
		assert.Equal(t, expected.status, response.status, members)
		assert.Contains(t, string(bytes.Join(response.parts, nil)), expected.body, members)
	}
}
