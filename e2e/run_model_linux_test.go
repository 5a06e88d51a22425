package e2e

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/tidwall/gjson"
)

// modelProtocol describes one provider's streaming API.
type modelProtocol struct {
	pathSuffix  string
	resultsPath string // selects the tool results in a request
	// formatEvents returns the events of a response that runs command, or that ends the session if command is empty.
	formatEvents func(callID int, command string) []string
}

var anthropicProtocol = modelProtocol{"/v1/messages", `messages.#.content|@flatten|#(type=="tool_result")#`, func(callID int, command string) []string {
	block, delta, stopReason := `{"type":"text","text":""}`, `{"type":"text_delta","text":"Done"}`, "end_turn"
	if command != "" {
		block, stopReason = fmt.Sprintf(`{"type":"tool_use","id":"toolu_%d","name":"Bash","input":{}}`, callID), "tool_use"
		delta = fmt.Sprintf(`{"type":"input_json_delta","partial_json":%q}`, fmt.Sprintf(`{"command":%q}`, command))
	}
	return []string{
		fmt.Sprintf(`{"type":"message_start","message":{"id":"msg_%d","type":"message","role":"assistant","model":"scripted","content":[],"usage":{"input_tokens":1,"output_tokens":1}}}`, callID),
		`{"type":"content_block_start","index":0,"content_block":` + block + `}`,
		`{"type":"content_block_delta","index":0,"delta":` + delta + `}`,
		`{"type":"content_block_stop","index":0}`,
		`{"type":"message_delta","delta":{"stop_reason":"` + stopReason + `"},"usage":{"output_tokens":1}}`,
		`{"type":"message_stop"}`,
	}
}}

var openAIProtocol = modelProtocol{"/responses", `input.#(type=="function_call_output")#`, func(callID int, command string) []string {
	item := `{"type":"message","role":"assistant","content":[{"type":"output_text","text":"Done"}]}`
	if command != "" {
		item = fmt.Sprintf(`{"type":"function_call","call_id":"call_%d","name":"exec_command","arguments":%q}`, callID, fmt.Sprintf(`{"cmd":%q,"login":false,"yield_time_ms":30000}`, command))
	}
	return []string{
		`{"type":"response.created","response":{"id":"response"}}`,
		`{"type":"response.output_item.done","item":` + item + `}`,
		`{"type":"response.completed","response":{"id":"response"}}`,
	}
}}

var geminiProtocol = modelProtocol{":streamGenerateContent", `contents.#.parts|@flatten|#.functionResponse`, func(_ int, command string) []string {
	part := `{"text":"Done"}`
	if command != "" {
		part = fmt.Sprintf(`{"functionCall":{"name":"run_shell_command","args":{"command":%q}}}`, command)
	}
	return []string{`{"candidates":[{"content":{"role":"model","parts":[` + part + `]},"finishReason":"STOP"}]}`}
}}

// scriptedModel is a model server that requests one shell command in each turn.
type scriptedModel struct {
	*httptest.Server
	mu      sync.Mutex
	results []gjson.Result
}

// newScriptedModel calls beforeCommand with each command before it sends that command, and with "" before its final response.
func newScriptedModel(t *testing.T, protocol modelProtocol, commands []string, beforeCommand func(string)) *scriptedModel {
	model := &scriptedModel{}
	model.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil || !strings.HasSuffix(r.URL.Path, protocol.pathSuffix) {
			http.NotFound(w, r)
			return
		}
		results, command := gjson.GetBytes(body, protocol.resultsPath).Array(), ""
		model.mu.Lock()
		defer model.mu.Unlock()
		if len(results) >= len(model.results) { // otherwise it is a side request, such as for a title
			if model.results = results; len(results) < len(commands) {
				command = commands[len(results)]
			}
			beforeCommand(command)
		}
		w.Header().Set("Content-Type", "text/event-stream")
		for _, event := range protocol.formatEvents(len(results), command) {
			if eventType := gjson.Get(event, "type"); eventType.Exists() {
				_, _ = fmt.Fprintf(w, "event: %s\n", eventType)
			}
			_, _ = fmt.Fprintf(w, "data: %s\n\n", event)
		}
	}))
	t.Cleanup(model.Close)
	return model
}

// listResults returns the tool results that the model has received, as JSON.
func (m *scriptedModel) listResults() (results []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, result := range m.results {
		results = append(results, result.Raw)
	}
	return results
}
