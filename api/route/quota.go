package route

import (
	"cmp"
	"math"
	"net/http"
	"time"

	"github.com/gin-gonic/gin"

	"toolgate/internal/access"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/limits"
)

// Write deadlines for a large response. The shorter one applies when the response does not fit in the --max-held-bytes quota.
const (
	largeResponseTimeout     = 2 * time.Minute
	overQuotaResponseTimeout = 5 * time.Second
)

// installMeters wraps the request body and the response writer, so that the byte limits apply to every handler.
func (r *Request) installMeters() {
	r.Gin.Writer = &meteredWriter{ResponseWriter: r.Gin.Writer, request: r}
	// net/http's request retains the original Body, which the server inspects to decide whether to reuse the connection.
	metered := *r.Gin.Request
	r.meteredBody = meteredBody{source: metered.Body, request: r, reachedEOF: metered.ContentLength == 0}
	metered.Body, r.Gin.Request = &r.meteredBody, &metered
}

func (r *Request) releaseQuotas() {
	for _, release := range r.releases {
		release()
	}
}

// getQuotaKey returns the ID that quotas are charged to: the agent's, or else the token's.
func (r *Request) getQuotaKey() ids.UUID {
	if r.Actor.Kind == access.GatewayToken {
		return r.Actor.TokenID
	}
	return cmp.Or(r.Actor.AgentID, r.Actor.TokenID)
}

// ReserveRequests reserves n open-request permits until the request ends. Users are exempt from the per-process limit, so that they can approve during an overload.
func (r *Request) ReserveRequests(n int) error {
	bound := r.guard.Limits.GetRequestBound()
	if r.Actor.IsUser() {
		bound.Process = math.MaxInt64
	}
	return r.deferRelease(r.guard.requestQuota.Acquire(r.getQuotaKey(), int64(n), bound))
}

// ConvertToStream exchanges the request's reservations for a stream permit, so that long-lived streams cannot exhaust the permits of calls.
func (r *Request) ConvertToStream() error {
	if r.meteredBody.reserved {
		return newTooLargeError("The body of a request for a stream has at most %d bytes", limits.SmallPayloadBytes)
	}
	r.releaseQuotas()
	r.releases = nil
	return r.deferRelease(r.guard.streamQuota.Acquire(r.getQuotaKey(), 1, r.guard.Limits.GetStreamBound()))
}

// ReserveResponseBytes reserves size bytes of the --max-held-bytes quota until the request ends.
func (r *Request) ReserveResponseBytes(size int) error {
	if size <= limits.SmallPayloadBytes {
		return nil
	}
	err := r.deferRelease(r.acquireBytes(int64(size)))
	r.responseReserved = r.responseReserved || err == nil
	return err
}

func (r *Request) acquireBytes(n int64) (release func(), err error) {
	return r.guard.byteQuota.Acquire(r.getQuotaKey(), n, r.guard.Limits.GetByteBound("requests and replies in memory"))
}

// deferRelease schedules release for the end of the request, unless err is set. It returns err.
func (r *Request) deferRelease(release func(), err error) error {
	if err == nil {
		r.releases = append(r.releases, release)
	}
	return err
}

// meteredWriter sets a write deadline on large responses, so that a client that stops reading cannot pin them in memory.
type meteredWriter struct {
	gin.ResponseWriter
	request *Request
}

// Unwrap lets http.ResponseController reach the connection.
func (w *meteredWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *meteredWriter) Write(p []byte) (int, error) {
	w.request.AbandonBody()
	if len(p) <= limits.SmallPayloadBytes || !w.request.authenticated { // public responses are shared buffers, not allocated per request
		return w.ResponseWriter.Write(p)
	}
	timeout := overQuotaResponseTimeout
	if w.request.responseReserved {
		timeout = largeResponseTimeout
	} else if release, err := w.request.acquireBytes(int64(len(p))); err == nil {
		defer release()
		timeout = largeResponseTimeout
	}
	connection := http.NewResponseController(w.ResponseWriter)
	_ = connection.SetWriteDeadline(time.Now().Add(timeout)) // fails only on a closed connection
	defer func() { _ = connection.SetWriteDeadline(time.Time{}) }()
	return w.ResponseWriter.Write(p)
}
