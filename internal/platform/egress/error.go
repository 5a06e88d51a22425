package egress

import (
	"context"
	"errors"
	"fmt"
	"net/http"
)

// Values of Error.Code. They are public reason codes.
const (
	CodeInvalidRequest      = "invalid_parameters"   // the request cannot be built
	CodeDenied              = "deny_egress"          // Rules do not allow the address
	CodeUnreachable         = "upstream_unreachable" // no connection was established
	CodeTimeout             = "tool_timeout"
	CodeDropped             = "upstream_dropped" // the connection closed before the response was complete
	CodeTooLarge            = "result_too_large"
	CodeUnsupportedEncoding = "unsupported_encoding"
)

// Error describes a request that produced no usable response.
type Error struct {
	Code        string
	Message     string // never contains the URL's query or response bytes, which can include a credential
	RequestSent bool   // false only if no byte of the request was written
}

func (e *Error) Error() string { return e.Message }

// NewInterruptedError returns the error for a request that was sent and received no complete response.
// It omits net/http's error, which can quote response bytes.
func NewInterruptedError(req *http.Request) *Error {
	if isTimedOut(req) {
		return &Error{Code: CodeTimeout, RequestSent: true, Message: req.URL.Host + " did not respond before the timeout"}
	}
	return &Error{Code: CodeDropped, RequestSent: true, Message: "The connection to " + req.URL.Host + " closed before the response was complete"}
}

// NewTooLargeError returns the error for a response that exceeds maxBytes.
func NewTooLargeError(maxBytes int64) *Error {
	return &Error{Code: CodeTooLarge, RequestSent: true,
		Message: fmt.Sprintf("The upstream received the call, but its response is larger than %d bytes (--max-result-bytes)", maxBytes)}
}

func newUnsentError(req *http.Request, cause error) *Error {
	if denial, ok := errors.AsType[*Error](cause); ok {
		return &Error{Code: denial.Code, Message: fmt.Sprintf("%s may not be called: %s", req.URL.Host, denial)}
	}
	err := &Error{Code: CodeUnreachable, Message: fmt.Sprintf("%s could not be reached: %s", req.URL.Host, cause)}
	if isTimedOut(req) {
		err.Code = CodeTimeout
	}
	return err
}

func newInvalidRequestError(format string, args ...any) *Error {
	return &Error{Code: CodeInvalidRequest, Message: fmt.Sprintf(format, args...)}
}

func isTimedOut(req *http.Request) bool {
	return errors.Is(req.Context().Err(), context.DeadlineExceeded)
}
