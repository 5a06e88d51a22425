// Package apiclient is a client for Toolgate's public HTTP API. The CLI, the demo, the tests and the benchmark use it.
package apiclient

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/redact"
)

// The transports pool enough idle connections for many concurrent requests. They do not follow redirects.
var (
	proxyTransport  = newTransport(http.ProxyFromEnvironment)
	directTransport = newTransport(nil)
)

func newTransport(proxy func(*http.Request) (*url.URL, error)) *http.Transport {
	return &http.Transport{
		Proxy: proxy, MaxIdleConnsPerHost: 2048, DialContext: (&net.Dialer{Timeout: 30 * time.Second}).DialContext,
		// The server closes an unused connection after 10 s. A POST that races with the close fails, and is not retried.
		IdleConnTimeout: 5 * time.Second,
	}
}

// ErrUnreachable is wrapped by the error of a request that received no response or an incomplete one.
var ErrUnreachable = errors.New("no response")

// Client sends requests to one instance with one credential.
type Client struct {
	URL    string
	Key    string // bearer token; may be empty
	Header http.Header
	Direct bool // ignore the proxy environment variables
	// CheckServer, if set, runs before each request. If it returns an error, the request is not sent.
	CheckServer func() error
}

// WithKey returns a copy of c that uses key as its bearer token.
func (c Client) WithKey(key string) Client {
	c.Key = key
	return c
}

// WithHeader returns a copy of c that also sets the given header on each request.
func (c Client) WithHeader(name, value string) Client {
	c.Header = maps.Clone(c.Header)
	if c.Header == nil {
		c.Header = http.Header{}
	}
	c.Header.Set(name, value)
	return c
}

// Response is an HTTP response with any status code.
type Response struct {
	Status int
	Header http.Header
	Body   []byte
}

// Send sends one request. A string body is sent unchanged, and any other non-nil body is encoded as JSON.
func (c Client) Send(ctx context.Context, method, path string, body any) (Response, error) {
	if c.CheckServer != nil {
		if err := c.CheckServer(); err != nil {
			return Response{}, err
		}
	}
	var payload []byte
	var err error
	if text, ok := body.(string); ok {
		payload = []byte(text)
	} else if body != nil {
		if payload, err = json.Marshal(body); err != nil {
			return Response{}, err
		}
	}
	request, err := http.NewRequestWithContext(ctx, method, strings.TrimRight(c.URL, "/")+path, bytes.NewReader(payload))
	if err != nil {
		return Response{}, err
	}
	request.Header.Set("Content-Type", "application/json")
	if c.Key != "" {
		request.Header.Set("Authorization", "Bearer "+c.Key)
	}
	maps.Copy(request.Header, c.Header)
	transport := proxyTransport
	if c.Direct {
		transport = directTransport
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return Response{}, fmt.Errorf("%w from %s: %w", ErrUnreachable, c.URL, err)
	}
	defer func() { _ = response.Body.Close() }()
	responseBody, err := io.ReadAll(response.Body)
	if err != nil {
		return Response{}, fmt.Errorf("%w from %s: read body: %w", ErrUnreachable, c.URL, err)
	}
	return Response{Status: response.StatusCode, Header: response.Header, Body: responseBody}, nil
}

// Do calls Send and decodes a 2xx response into out, unless out is nil. For any other status, the error includes the raw response body.
func (c Client) Do(ctx context.Context, method, path string, body, out any) error {
	response, err := c.Send(ctx, method, path, body)
	switch {
	case err != nil:
		return err
	case response.Status/100 != 2:
		return fmt.Errorf("%s %s: %d %s", method, path, response.Status, bytes.TrimSpace(response.Body))
	case out == nil:
		return nil
	}
	return json.Unmarshal(response.Body, out)
}

// Error is a decoded non-2xx response.
type Error struct {
	Status  int            `json:"-"`
	Code    string         `json:"code"`
	Message string         `json:"message"`
	Details jsontext.Value `json:"details"`
}

// Error returns the message and any validation issues, with invisible characters escaped.
func (e *Error) Error() string {
	var issues []apierror.Issue
	_ = json.Unmarshal(e.Details, &issues) // details of any other type are not displayed
	return redact.EscapeInvisible((&apierror.Error{Message: e.Message, Issues: issues}).Error(), "")
}

// GetError returns the *Error in err's chain, or a zero Error if there is none.
func GetError(err error) *Error {
	if apiErr, ok := errors.AsType[*Error](err); ok {
		return apiErr
	}
	return &Error{}
}

// ParseError accepts both of the server's formats: "error" is either the message or an object with the fields of Error.
func ParseError(request string, response Response) *Error {
	apiErr := &Error{Status: response.Status}
	var body struct {
		Error jsontext.Value `json:"error"`
	}
	_ = json.Unmarshal(response.Body, &body) // for a non-JSON body, such as a proxy's error page, only the status is reported
	if json.Unmarshal(body.Error, &apiErr.Message) == nil {
		_ = json.Unmarshal(response.Body, apiErr)
	} else if json.Unmarshal(body.Error, apiErr) != nil {
		apiErr.Message = fmt.Sprintf("%s returned %d %s; check that the URL is a Toolgate instance", request, response.Status, http.StatusText(response.Status))
	}
	return apiErr
}

// Fetch returns the body of a 2xx response. It returns an *Error for any other status, and ctx.Err() if ctx ends the request.
func (c Client) Fetch(ctx context.Context, method, path string, body any) ([]byte, error) {
	response, err := c.Send(ctx, method, path, body)
	switch {
	case err != nil:
		return nil, cmp.Or(ctx.Err(), err)
	case response.Status/100 != 2:
		return nil, ParseError(method+" "+path, response)
	}
	return response.Body, nil
}

// FetchJSON calls Fetch and decodes the response body as a T.
func (c Client) FetchJSON[T any](ctx context.Context, method, path string, body any) (out T, err error) {
	responseBody, err := c.Fetch(ctx, method, path, body)
	if err == nil {
		err = json.Unmarshal(responseBody, &out)
	}
	return out, err
}

// Get is FetchJSON with the method GET.
func (c Client) Get[T any](ctx context.Context, path string) (T, error) {
	return c.FetchJSON[T](ctx, http.MethodGet, path, nil)
}

// Post is FetchJSON with the method POST.
func (c Client) Post[T any](ctx context.Context, path string, body any) (T, error) {
	return c.FetchJSON[T](ctx, http.MethodPost, path, body)
}

// Fields is a request body that has only string fields.
type Fields map[string]string
