package e2e

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"toolgate/internal/cli/apiclient"
)

// testTimeout bounds every wait for an expected event. It is long so that machine load does not fail a test.
const testTimeout = 2 * time.Minute

// client sends API requests with one credential. Each body parameter is a fmt format string for JSON.
type client struct {
	apiclient.Client
	t *testing.T
}

func (c client) withKey(key string) client            { return client{c.WithKey(key), c.t} }
func (c client) withHeader(name, value string) client { return client{c.WithHeader(name, value), c.t} }

func (c client) send(method, path, body string, args ...any) apiResponse {
	c.t.Helper()
	if len(args) > 0 {
		body = fmt.Sprintf(body, args...)
	}
	response, err := c.Send(c.t.Context(), method, path, body)
	require.NoError(c.t, err)
	recordResponse(method, c.URL+path, response.Status)
	return apiResponse{response, c.t}
}

func (c client) get(path string) apiResponse {
	c.t.Helper()
	return c.send(http.MethodGet, path, "")
}

func (c client) post(path, body string, args ...any) apiResponse {
	c.t.Helper()
	return c.send(http.MethodPost, path, body, args...)
}

func (c client) put(path, body string, args ...any) apiResponse {
	c.t.Helper()
	return c.send(http.MethodPut, path, body, args...)
}

func (c client) patch(path, body string, args ...any) apiResponse {
	c.t.Helper()
	return c.send(http.MethodPatch, path, body, args...)
}

func (c client) delete(path string) apiResponse {
	c.t.Helper()
	return c.send(http.MethodDelete, path, "")
}

// postAsync posts body in a goroutine, and sends the response on the returned channel. After a transport error, its status is 0.
func (c client) postAsync(ctx context.Context, path, body string) <-chan apiResponse {
	responses := make(chan apiResponse, 1)
	go func() {
		response, _ := c.Send(ctx, http.MethodPost, path, body)
		responses <- apiResponse{response, c.t}
	}()
	return responses
}

// createResource posts body, requires status 201, and returns the id field.
func (c client) createResource(path, body string, args ...any) string {
	c.t.Helper()
	return c.post(path, body, args...).requireStatus(http.StatusCreated).requireString("id")
}

// apiResponse is an HTTP response with assertion methods. Their path parameters use gjson syntax.
type apiResponse struct {
	apiclient.Response
	t *testing.T
}

func (r apiResponse) String() string                    { return string(r.Body) }
func (r apiResponse) getField(path string) gjson.Result { return gjson.GetBytes(r.Body, path) }

func (r apiResponse) requireStatus(status int) apiResponse {
	r.t.Helper()
	require.Equal(r.t, status, r.Status, "%.2000s", r.Body)
	return r
}

func (r apiResponse) requireOK() apiResponse {
	r.t.Helper()
	return r.requireStatus(http.StatusOK)
}

// requireField requires that the string form of the value at path equals expected.
func (r apiResponse) requireField(path, expected string) apiResponse {
	r.t.Helper()
	require.Equal(r.t, expected, r.getField(path).String(), "%s in %.2000s", path, r.Body)
	return r
}

// requireNoField requires that path does not exist.
func (r apiResponse) requireNoField(path string) apiResponse {
	r.t.Helper()
	require.False(r.t, r.getField(path).Exists(), "%s in %.2000s", path, r.Body)
	return r
}

// requireString returns the string form of the value at path, and requires that it is not empty.
func (r apiResponse) requireString(path string) string {
	r.t.Helper()
	require.NotEmpty(r.t, r.getField(path).String(), "%s in %.2000s", path, r.Body)
	return r.getField(path).String()
}

// getStrings returns the elements of the array at path as strings.
func (r apiResponse) getStrings(path string) (values []string) {
	for _, value := range r.getField(path).Array() {
		values = append(values, value.String())
	}
	return values
}

// waitUntil polls condition on the calling goroutine, and fails the test after testTimeout.
func waitUntil(t *testing.T, description string, condition func() bool) {
	t.Helper()
	for startedAt := time.Now(); !condition(); {
		elapsed := time.Since(startedAt)
		require.Less(t, elapsed, testTimeout, "timed out waiting until %s", description)
		time.Sleep(min(10*time.Millisecond+elapsed/20, 200*time.Millisecond)) // the backoff limits the CPU time of long waits
	}
}

// runConcurrently runs call in count goroutines that start simultaneously, and returns the results by index.
func runConcurrently[T any](count int, call func(i int) T) []T {
	results := make([]T, count)
	start := make(chan struct{})
	var calls sync.WaitGroup
	for i := range count {
		calls.Go(func() {
			<-start
			results[i] = call(i)
		})
	}
	close(start)
	calls.Wait()
	return results
}
