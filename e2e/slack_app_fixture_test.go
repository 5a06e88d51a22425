package e2e

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/coder/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/tidwall/gjson"
)

const (
	slackTeamID    = "T0TEAM"
	slackChannelID = "C0APPROVERS"
	slackBotToken  = "xoxb-1111-bot-token-value"
	slackAppToken  = "xapp-1-A0APP-app-token-value"
)

// slackWorkspace is a mock of Slack's Web API and Socket Mode, written from docs.slack.dev.
type slackWorkspace struct {
	*httptest.Server
	t *testing.T

	mu               sync.Mutex
	usersByID        map[string]string // JSON user objects
	messages         []slackPost
	sockets          []*websocket.Conn // those that receive clicks
	openedCount      int
	clickCount       int
	rateLimitedCount int               // the number of further chat.postMessage requests to reject
	acknowledged     map[string]bool   // by envelope ID
	responses        map[string]string // by envelope ID
}

type slackPost struct{ conversationID, timestamp, threadTimestamp, text, blocks string }

func (p slackPost) hasButtons() bool { return gjson.Get(p.blocks, `#(type=="actions")`).Exists() }

func newSlackWorkspace(t *testing.T) *slackWorkspace {
	w := &slackWorkspace{t: t, usersByID: map[string]string{}, acknowledged: map[string]bool{}, responses: map[string]string{}}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /api/{method}", w.serveMethod)
	mux.HandleFunc("GET /link", w.serveSocket)
	mux.HandleFunc("POST /actions/{envelopeID}", func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		assert.Equal(t, `["ephemeral",false]`, gjson.GetBytes(body, "[response_type,replace_original]").Raw)
		assert.Empty(t, r.Header.Get("Authorization"))
		w.runLocked(func() { w.responses[r.PathValue("envelopeID")] = gjson.GetBytes(body, "text").Str })
	})
	w.Server = httptest.NewServer(mux)
	t.Cleanup(w.Close)
	return w
}

func (w *slackWorkspace) runLocked(run func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	run()
}

func (w *slackWorkspace) waitUntilLocked(description string, condition func() bool) {
	w.t.Helper()
	waitUntil(w.t, description, func() (isMet bool) {
		w.runLocked(func() { isMet = condition() })
		return isMet
	})
}

// addUser returns the ID of a new user. fields are JSON members, which take precedence over the defaults.
func (w *slackWorkspace) addUser(email, fields string) string {
	id := "U" + rand.Text()
	if !strings.Contains(fields, "team_id") {
		fields += fmt.Sprintf(`, "team_id": %q`, slackTeamID)
	}
	w.runLocked(func() { w.usersByID[id] = fmt.Sprintf(`{"id": %q, "profile": {"email": %q}, %s}`, id, email, fields) })
	return id
}

func (w *slackWorkspace) serveMethod(response http.ResponseWriter, r *http.Request) {
	w.mu.Lock()
	defer w.mu.Unlock()
	method := r.PathValue("method")
	if method == "chat.postMessage" && w.rateLimitedCount > 0 {
		w.rateLimitedCount--
		response.Header().Set("Retry-After", "1")
		response.WriteHeader(http.StatusTooManyRequests)
	} else if fields, errorCode := w.callMethod(method, r); errorCode != "" {
		_, _ = fmt.Fprintf(response, `{"ok": false, "error": %q}`, errorCode)
	} else {
		_, _ = fmt.Fprintf(response, `{"ok": true, %s}`, fields)
	}
}

func (w *slackWorkspace) callMethod(method string, r *http.Request) (fields, errorCode string) {
	expectedToken := slackBotToken
	if method == "apps.connections.open" {
		expectedToken = slackAppToken
	}
	if r.Header.Get("Authorization") != "Bearer "+expectedToken {
		return "", "invalid_auth"
	}
	switch method {
	case "apps.connections.open":
		return fmt.Sprintf(`"url": "ws://%s/link?ticket=%s"`, r.Host, rand.Text()), ""
	case "auth.test":
		return fmt.Sprintf(`"team_id": %q`, slackTeamID), ""
	case "users.info":
		if user := w.usersByID[r.FormValue("user")]; user != "" {
			return `"user": ` + user, ""
		}
		return "", "user_not_found"
	case "users.lookupByEmail":
		for _, user := range w.usersByID {
			if strings.EqualFold(gjson.Get(user, "profile.email").Str, r.FormValue("email")) {
				return `"user": ` + user, ""
			}
		}
		return "", "users_not_found"
	case "chat.postMessage", "chat.update":
		return w.storeMessage(slackPost{r.FormValue("channel"), r.FormValue("ts"), r.FormValue("thread_ts"), r.FormValue("text"), r.FormValue("blocks")})
	}
	return "", "unknown_method"
}

// storeMessage posts post or, if it has a timestamp, updates the message. The conversation with the user U1 is DU1.
func (w *slackWorkspace) storeMessage(post slackPost) (fields, errorCode string) {
	if w.usersByID[post.conversationID] != "" && post.timestamp == "" {
		post.conversationID = "D" + post.conversationID
	}
	index := slices.IndexFunc(w.messages, func(p slackPost) bool {
		return p.conversationID == post.conversationID && p.timestamp == post.timestamp
	})
	switch {
	case post.conversationID != slackChannelID && !strings.HasPrefix(post.conversationID, "D"):
		return "", "channel_not_found"
	case !isValidBlockKit(gjson.Get(post.blocks, `#(type!="actions")#`).Array()):
		return "", "invalid_blocks"
	case post.timestamp == "":
		post.timestamp = fmt.Sprintf("1700000000.%06d", len(w.messages))
		w.messages = append(w.messages, post)
	case index < 0:
		return "", "message_not_found"
	default:
		w.messages[index] = post
	}
	return fmt.Sprintf(`"channel": %q, "ts": %q`, post.conversationID, post.timestamp), ""
}

func (w *slackWorkspace) serveSocket(response http.ResponseWriter, r *http.Request) {
	conn, err := websocket.Accept(response, r, nil)
	if err != nil {
		return
	}
	defer func() { _ = conn.CloseNow() }()
	w.runLocked(func() {
		w.sockets, w.openedCount = append(w.sockets, conn), w.openedCount+1
		err = conn.Write(r.Context(), websocket.MessageText, fmt.Appendf(nil, `{"type": "hello", "num_connections": %d}`, len(w.sockets)))
	})
	for err == nil {
		var data []byte
		_, data, err = conn.Read(context.Background())
		w.runLocked(func() { w.acknowledged[gjson.GetBytes(data, "envelope_id").Str] = true })
	}
	w.runLocked(func() { w.sockets = slices.DeleteFunc(w.sockets, func(c *websocket.Conn) bool { return c == conn }) })
}

// waitForMessage returns the first top-level message in conversationID whose blocks contain all of texts.
func (w *slackWorkspace) waitForMessage(conversationID string, texts ...string) (found slackPost) {
	w.t.Helper()
	w.waitUntilLocked(fmt.Sprintf("%s has a message with %q", conversationID, texts), func() bool {
		return slices.ContainsFunc(w.messages, func(p slackPost) bool {
			found = p
			return p.conversationID == conversationID && p.threadTimestamp == "" && !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(p.blocks, text) })
		})
	})
	return found
}

// clickButton sends the click to the sockets in turn, and returns the text of the ephemeral response.
func (w *slackWorkspace) clickButton(userID string, post slackPost, label string) (response string) {
	w.t.Helper()
	envelopeID, button := rand.Text(), gjson.Get(post.blocks, `#(type=="actions").elements.#(text.text=="`+label+`")`)
	w.waitUntilLocked("a socket accepted the click", func() bool {
		w.clickCount++
		return len(w.sockets) > 0 && w.sockets[w.clickCount%len(w.sockets)].Write(w.t.Context(), websocket.MessageText, fmt.Appendf(nil, `{
			"type": "interactive", "envelope_id": %q, "accepts_response_payload": false, "payload": {
				"type": "block_actions", "team": {"id": %q}, "user": {"id": %q}, "response_url": "%s/actions/%[1]s",
				"container": {"type": "message", "channel_id": %[5]q, "message_ts": %q}, "actions": [%s]}}`,
			envelopeID, slackTeamID, userID, w.URL, post.conversationID, post.timestamp, button.Raw)) == nil
	})
	w.waitUntilLocked("the click was acknowledged and has a response", func() bool {
		response = w.responses[envelopeID]
		return w.acknowledged[envelopeID] && response != ""
	})
	return response
}
