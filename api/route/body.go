package route

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"net/http"
	"time"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
)

const (
	// unreadBodyTimeout bounds the wait for a small, unneeded request body, which must be read before the connection can be reused.
	unreadBodyTimeout = 250 * time.Millisecond
	// lingerTimeout bounds how long a client may continue to send its body after the response.
	lingerTimeout = 30 * time.Second
)

var errIncompleteBody = apierror.BadRequest("The request body is incomplete")

// GetBody returns the request body, or an error if it exceeds the size or depth limit. An empty body is returned as {}.
func (r *Request) GetBody() (_ []byte, err error) {
	if r.body == nil {
		r.body, err = r.readBody()
	}
	return r.body, err
}

func (r *Request) readBody() ([]byte, error) {
	if err := r.meteredBody.checkLimits(); err != nil { // before allocating a buffer of the declared Content-Length
		return nil, err
	}
	buffer := bytes.NewBuffer(make([]byte, 0, r.Gin.Request.ContentLength+bytes.MinRead))
	if _, err := buffer.ReadFrom(&r.meteredBody); apierror.From(err) != nil {
		return nil, err
	} else if err != nil {
		return nil, errIncompleteBody
	}
	body := bytes.TrimPrefix(buffer.Bytes(), []byte("\ufeff")) // strips the UTF-8 byte order mark that Windows editors add
	if len(bytes.TrimSpace(body)) == 0 {
		return []byte("{}"), nil
	}
	if err := jsonapi.CheckDepth(body, r.guard.Limits.JSONDepth); err != nil {
		return nil, err
	}
	return body, nil
}

// prefetchBody buffers a small request body. net/http detects a disconnect only after the body has been read,
// so a queue of requests with unread bodies would fill up with those whose clients have timed out.
func (r *Request) prefetchBody() error {
	if declared := r.Gin.Request.ContentLength; declared <= 0 || declared > limits.SmallPayloadBytes {
		return nil
	}
	body, err := io.ReadAll(r.meteredBody.source)
	if err != nil {
		return errIncompleteBody
	}
	r.meteredBody.source = bytes.NewReader(body)
	return nil
}

// AbandonBody prevents a slow request body from delaying the response: net/http reads the remaining body before it responds,
// unless the connection will be closed. meteredWriter calls it on each write.
func (r *Request) AbandonBody() {
	if r.meteredBody.reachedEOF || r.meteredBody.abandoned {
		return
	}
	r.meteredBody.abandoned = true
	r.setReadTimeout(unreadBodyTimeout)
	if declared := r.Gin.Request.ContentLength; declared < 0 || declared > limits.SmallPayloadBytes {
		r.Gin.Header("Connection", "close")
	}
}

// drainBody flushes the response and then discards the remaining request body.
// Otherwise a client that is still sending would get a broken pipe instead of the error response.
func (r *Request) drainBody() {
	if r.meteredBody.reachedEOF {
		return
	}
	r.AbandonBody()
	r.Gin.Writer.Flush()
	r.setReadTimeout(lingerTimeout)
	_, _ = io.CopyN(io.Discard, r.meteredBody.source, 2*r.guard.Limits.RequestBytes)
}

func (r *Request) setReadTimeout(timeout time.Duration) {
	_ = http.NewResponseController(r.Gin.Writer).SetReadDeadline(time.Now().Add(timeout)) // fails only on a closed connection
}

// meteredBody returns an error as soon as the body exceeds --max-request-bytes or the --max-held-bytes quota.
type meteredBody struct {
	source    io.Reader
	request   *Request
	bytesRead int64

	reserved, reachedEOF, abandoned bool
}

func (b *meteredBody) Read(p []byte) (int, error) {
	if err := b.checkLimits(); err != nil {
		return 0, err
	}
	n, err := b.source.Read(p)
	b.bytesRead += int64(n)
	b.reachedEOF = b.reachedEOF || errors.Is(err, io.EOF)
	return n, cmp.Or(b.checkLimits(), err)
}

// Close does nothing, because closing the source blocks until the remaining body arrives. net/http closes it.
func (b *meteredBody) Close() error { return nil }

func (b *meteredBody) checkLimits() error {
	r := b.request
	declared, maxBytes := r.Gin.Request.ContentLength, r.guard.Limits.RequestBytes
	switch size := max(declared, b.bytesRead); {
	case size > maxBytes:
		return newTooLargeError("The request body is larger than %d bytes (--max-request-bytes)", maxBytes)
	case size <= limits.SmallPayloadBytes || b.reserved:
		return nil
	case !r.authenticated:
		return newTooLargeError("Without a valid token, a request body has at most %d bytes", limits.SmallPayloadBytes)
	case declared < 0:
		declared = maxBytes
	}
	err := r.deferRelease(r.acquireBytes(declared))
	b.reserved = err == nil
	return err
}

func newTooLargeError(format string, limit int64) error {
	return apierror.New(apierror.KindTooLarge, "request_too_large", format, limit)
}
