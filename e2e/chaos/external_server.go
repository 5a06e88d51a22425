package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/tidwall/gjson"
)

// externalServer simulates the provider, the agent's webhook and the notification channel.
// It records their requests, and randomly blocks, drops the connection or returns 500.
type externalServer struct {
	*httptest.Server
	requestBlocked chan struct{} // closed at the first allowed request with no idempotency key, which gets no response
	blockOnce      sync.Once

	refreshCount atomic.Int64
	leaks        leakDetector

	mu       sync.Mutex
	random   *rand.Rand
	recorded externalRecord
}

type externalRecord struct {
	requests      map[string][]string      // by operation: each request's idempotency key
	results       map[string][]webhookPush // by invocation: each tool.result that was pushed
	bodies        map[string][]string      // by operation: each request's body
	notifications map[string][]string      // by invocation: the type of each notification that the channel acknowledged
}

type webhookPush struct {
	deliveryID, status string
	isAcknowledged     bool // the receiver returned 2xx
}

func newExternalServer(seed uint64) *externalServer {
	s := &externalServer{requestBlocked: make(chan struct{}), random: rand.New(rand.NewPCG(seed, 1))}
	s.recorded = externalRecord{map[string][]string{}, map[string][]webhookPush{}, map[string][]string{}, map[string][]string{}}
	mux := http.NewServeMux()
	mux.HandleFunc("/authorize", serveAuthorization)
	mux.HandleFunc("/token", s.serveToken)
	mux.Handle("/", s)
	s.Server = httptest.NewServer(mux)
	return s
}

func (s *externalServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return
	}
	if hasExpiredAccessToken(r) {
		w.WriteHeader(http.StatusUnauthorized)
		return
	}
	s.leaks.scan("a request to "+r.URL.Path, string(body))
	s.mu.Lock()
	sample := s.random.IntN(100)
	if delivery := gjson.ParseBytes(body); r.URL.Path == "/channel" {
		sample = min(sample+6, 8) // a channel sends sequentially, so it gets no blocked or slow responses
		if id := delivery.Get("request.call.invocationId").String(); sample == 8 {
			s.recorded.notifications[id] = append(s.recorded.notifications[id], delivery.Get("type").String())
		}
	} else if r.URL.Path != "/webhook" {
		operation := path.Base(r.URL.Path)
		s.recorded.requests[operation] = append(s.recorded.requests[operation], r.Header.Get("Idempotency-Key"))
		s.recorded.bodies[operation] = append(s.recorded.bodies[operation], string(body))
		if path.Dir(r.URL.Path) == "/"+ruleAllow && r.Header.Get("Idempotency-Key") == "" {
			s.blockOnce.Do(func() { sample = 0; close(s.requestBlocked) })
		}
	} else if delivery.Get("type").String() == "tool.result" {
		id := delivery.Get("data.invocation_id").String()
		s.recorded.results[id] = append(s.recorded.results[id], webhookPush{delivery.Get("id").String(), delivery.Get("data.status").String(), sample >= 8})
	}
	s.mu.Unlock()

	switch {
	case sample < 1:
		<-r.Context().Done()
	case sample < 4:
		panic(http.ErrAbortHandler)
	case sample < 8:
		w.WriteHeader(http.StatusInternalServerError)
	default:
		time.Sleep(time.Duration(sample*sample) * 50 * time.Microsecond) // up to 500 ms, so that faults interrupt in-flight calls
		_, _ = io.WriteString(w, "done with "+r.Header.Get("Authorization"))
	}
}

func (s *externalServer) snapshotRecord() externalRecord {
	s.mu.Lock()
	defer s.mu.Unlock()
	return externalRecord{maps.Clone(s.recorded.requests), maps.Clone(s.recorded.results), maps.Clone(s.recorded.bodies), maps.Clone(s.recorded.notifications)}
}

// Close closes the client connections first, so that it does not wait for blocked requests.
func (s *externalServer) Close() {
	s.CloseClientConnections()
	s.Server.Close()
}

const (
	// secretPrefix starts every credential. The provider echoes credentials, and no client, webhook or log may receive one.
	secretPrefix = "canary-"

	accessTokenPrefix = secretPrefix + "access-"
	// The provider rejects an access token before its reported lifetime ends, so that some calls receive a 401.
	announcedTokenLifetime, actualTokenLifetime = 2 * time.Minute, 5 * time.Second
)

func serveAuthorization(w http.ResponseWriter, r *http.Request) {
	query := url.Values{"code": {"code"}, "state": {r.FormValue("state")}}
	http.Redirect(w, r, r.FormValue("redirect_uri")+"?"+query.Encode(), http.StatusFound)
}

// serveToken issues a new pair of tokens. One refresh in ten fails, with a 503 or a dropped connection.
func (s *externalServer) serveToken(w http.ResponseWriter, r *http.Request) {
	if refreshToken := r.FormValue("refresh_token"); refreshToken != "" {
		switch s.refreshCount.Add(1) % 20 {
		case 7:
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		case 17:
			panic(http.ErrAbortHandler)
		}
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = fmt.Fprintf(w, `{"token_type": "Bearer", "expires_in": %.0f, "access_token": "%s%d", "refresh_token": "%srefresh-%[3]d"}`,
		announcedTokenLifetime.Seconds(), accessTokenPrefix, time.Now().UnixNano(), secretPrefix)
}

func hasExpiredAccessToken(r *http.Request) bool {
	text, isAccessToken := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer "+accessTokenPrefix)
	issuedAt, _ := strconv.ParseInt(text, 10, 64)
	return isAccessToken && time.Since(time.Unix(0, issuedAt)) > actualTokenLifetime
}

// leakDetector records each text in which a credential appears.
type leakDetector struct {
	mu         sync.Mutex
	violations []string
}

func (d *leakDetector) scan(source, text string) {
	if index := strings.Index(text, secretPrefix); index >= 0 {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.violations = append(d.violations, fmt.Sprintf("a credential leaked in %s: %.200s", source, text[max(index-100, 0):]))
	}
}

func (d *leakDetector) listViolations() []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.violations
}

// stdioServerArgument makes this program run as the stdio MCP server of the connection "stdio".
const stdioServerArgument = "stdio-server"

type writeArguments struct {
	Method string `json:"method"`
	URL    string `json:"url"`
	Body   string `json:"body,omitempty"`
}

type writeResult struct {
	Body string `json:"body"`
}

// serveStdio serves the tool "write", which forwards a call to the provider, so that one request log covers every connection.
func serveStdio() {
	server := mcp.NewServer(&mcp.Implementation{Name: "chaos", Version: "1"}, nil)
	mcp.AddTool(server, &mcp.Tool{Name: "write"}, forwardWrite)
	if err := server.Run(context.Background(), &mcp.StdioTransport{}); err != nil {
		log.Print(err)
	}
}

func forwardWrite(ctx context.Context, _ *mcp.CallToolRequest, arguments writeArguments) (*mcp.CallToolResult, writeResult, error) {
	request, err := http.NewRequestWithContext(ctx, arguments.Method, arguments.URL, strings.NewReader(arguments.Body))
	if err != nil {
		return nil, writeResult{}, err
	}
	request.Close = true // net/http may resend a request on a reused connection
	request.Header.Set("Authorization", os.Getenv("TOKEN"))
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, writeResult{}, err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		return nil, writeResult{}, fmt.Errorf("the provider responded with %s", response.Status)
	}
	body, err := io.ReadAll(response.Body)
	return nil, writeResult{string(body)}, err
}
