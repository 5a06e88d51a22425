package main

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"net/http"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"
)

// newEchoHandler returns an upstream that does minimal work, so that the measurements reflect the gateway.
// /mcp is a stateless MCP server with the tool echo, or with N tools for ?tools=N.
// /api/ returns the request body. Both first sleep for ?delay=DURATION.
func newEchoHandler() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		w.Header().Set("Content-Type", "application/json")
		switch {
		case strings.HasPrefix(r.URL.Path, "/api/"):
			sleepForDelay(r)
			_, _ = io.WriteString(w, cmp.Or(string(body), "{}"))
		case r.Method == http.MethodPost:
			handleMCPRequest(w, r, gjson.ParseBytes(body))
		default:
			w.WriteHeader(http.StatusMethodNotAllowed)
		}
	})
}

func sleepForDelay(r *http.Request) {
	delay, _ := time.ParseDuration(r.URL.Query().Get("delay"))
	time.Sleep(delay)
}

func handleMCPRequest(w http.ResponseWriter, r *http.Request, request gjson.Result) {
	if request.Get("method").String() == "tools/call" {
		sleepForDelay(r)
	}
	tools, _ := strconv.Atoi(r.URL.Query().Get("tools"))
	if response := formatEchoResponse(request, tools); response != "" {
		_, _ = io.WriteString(w, response)
	} else {
		w.WriteHeader(http.StatusAccepted)
	}
}

// formatEchoResponse returns the response to a JSON-RPC request, or "" for a notification.
func formatEchoResponse(request gjson.Result, tools int) string {
	responseBody := `"error":{"code":-32601,"message":"Method not found"}`
	switch request.Get("method").String() {
	case "initialize":
		responseBody = `"result":{"protocolVersion":"2025-03-26","capabilities":{"tools":{}},"serverInfo":{"name":"echo","version":"1"}}`
	case "tools/list":
		responseBody = `"result":{"tools":[` + formatEchoTools(tools) + `]}`
	case "tools/call":
		responseBody = `"result":{"content":[{"type":"text","text":` + request.Get("params.arguments.message").Raw + `}]}`
	}
	if id := request.Get("id"); id.Exists() {
		return `{"jsonrpc":"2.0","id":` + id.Raw + `,` + responseBody + `}`
	}
	return ""
}

func formatEchoTools(count int) string {
	const tool = `{"name":%q,"description":"Returns the message that it is given, unchanged.","annotations":{"readOnlyHint":%t},` +
		`"inputSchema":{"type":"object","properties":{"message":{"type":"string","description":"Any text."}},"required":["message"]}}`
	tools := []string{fmt.Sprintf(tool, "echo", true)}
	for i := 1; i < count; i++ {
		tools = append(tools, fmt.Sprintf(tool, "echo_"+strconv.Itoa(i), i%2 == 0))
	}
	return strings.Join(tools, ",")
}

// formatArguments returns the echo tool's arguments, of about size bytes.
func formatArguments(n int64, size int) string {
	const sampleText = "The quarterly report lists each open order, its owner and the date on which it last changed. "
	return `{"message":"` + strconv.FormatInt(n, 10) + " " + strings.Repeat(sampleText, size/len(sampleText)+1)[:max(size-24, 0)] + `"}`
}

// serveStdio is the echo upstream on standard input and output.
func serveStdio() {
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		if response := formatEchoResponse(gjson.Parse(input.Text()), 1); response != "" {
			fmt.Println(response)
		}
	}
}
