// Package apierror defines the errors that are safe to return to a caller. Any other error is only logged.
package apierror

import (
	"errors"
	"fmt"
	"strings"
	"time"
)

// Error is a caller-visible error. Message contains no secret.
type Error struct {
	Kind       Kind
	Code       string
	Message    string
	Issues     []Issue       // set when a request fails validation
	Details    any           // a struct with machine-readable context
	RetryAfter time.Duration // set when the same request may succeed later
}

// Issue is a validation error for one field of a request.
type Issue struct {
	Code    string   `json:"code"`
	Path    []string `json:"path"`
	Message string   `json:"message"`
}

// Error returns the message, followed by each issue.
func (e *Error) Error() string {
	if len(e.Issues) == 0 {
		return e.Message
	}
	messages := make([]string, len(e.Issues))
	for i, issue := range e.Issues {
		messages[i] = issue.Message
	}
	return e.Message + ": " + strings.Join(messages, "; ")
}

// New returns an Error with the given kind, code and formatted message.
func New(kind Kind, code, format string, args ...any) *Error {
	return &Error{Kind: kind, Code: code, Message: fmt.Sprintf(format, args...)}
}

// WithDetails returns a copy with Details set.
func (e Error) WithDetails(details any) *Error {
	e.Details = details
	return &e
}

// WithRetryAfter returns a copy with RetryAfter set to delay.
func (e Error) WithRetryAfter(delay time.Duration) *Error {
	e.RetryAfter = delay
	return &e
}

// BadRequest returns the error for a malformed request.
func BadRequest(format string, args ...any) *Error {
	return New(KindInvalid, "bad_request", format, args...)
}

// Forbidden returns the error for an actor who lacks a permission.
func Forbidden(format string, args ...any) *Error {
	return New(KindForbidden, "forbidden", format, args...)
}

// NotFound returns the error for a missing object. The code derives from objectName: "Action request" gives action_request_not_found.
func NotFound(objectName string) *Error {
	code := strings.ReplaceAll(strings.ToLower(objectName), " ", "_") + "_not_found"
	return New(KindNotFound, code, "%s not found", objectName)
}

// Conflict returns the error for a request that the object's current state does not permit.
func Conflict(code, format string, args ...any) *Error {
	return New(KindConflict, code, format, args...)
}

// NameConflict returns the error for a name or key that is already in use. It repeats the code in Details, as Paperclip does.
func NameConflict(format string, args ...any) *Error {
	const code = "tool_access_name_conflict"
	return Conflict(code, format, args...).WithDetails(struct {
		Code string `json:"code"`
	}{code})
}

// Unprocessable returns the error for a well-formed but semantically invalid request.
func Unprocessable(format string, args ...any) *Error {
	return New(KindUnprocessable, "unprocessable", format, args...)
}

// Invalid returns the error for a request whose fields fail validation.
func Invalid(issues ...Issue) *Error {
	return &Error{Kind: KindInvalid, Code: "validation_error", Message: "Validation error", Issues: issues}
}

// InvalidField returns a validation error for the field at the dotted path. The message is path followed by problem, such as "is required".
func InvalidField(path, problem string) *Error {
	return Invalid(Issue{Code: "invalid", Path: strings.Split(path, "."), Message: path + " " + problem})
}

// From returns the first *Error in err's chain, or nil.
func From(err error) *Error {
	apiErr, _ := errors.AsType[*Error](err)
	return apiErr
}

// IsNotFound reports whether err has KindNotFound.
func IsNotFound(err error) bool {
	apiErr := From(err)
	return apiErr != nil && apiErr.Kind == KindNotFound
}
