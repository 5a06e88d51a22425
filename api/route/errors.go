package route

import (
	"errors"
	"log/slog"
	"math"
	"net/http"
	"strconv"
	"time"

	"github.com/gin-gonic/gin"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/storeerror"
)

// ErrMethodNotAllowed is returned when the path does not support the request's method.
var ErrMethodNotAllowed = apierror.New(apierror.KindMethodNotAllowed, "method_not_allowed", "Method not allowed")

// ErrorBody is the management API's error response. Code and ReasonCode are equal; existing scripts read either one.
type ErrorBody struct {
	Error      string `json:"error"`
	Code       string `json:"code"`
	ReasonCode string `json:"reasonCode"`
	Details    any    `json:"details,omitzero"`
}

// NewErrorBody returns apiErr's message and code, without its details.
func NewErrorBody(apiErr *apierror.Error) ErrorBody {
	return ErrorBody{Error: apiErr.Message, Code: apiErr.Code, ReasonCode: apiErr.Code}
}

// WriteRESTError writes apiErr in the management API's error format.
func WriteRESTError(c *gin.Context, apiErr *apierror.Error) {
	body := NewErrorBody(apiErr)
	if body.Details = apiErr.Details; apiErr.Issues != nil {
		body.Details = apiErr.Issues
	}
	WriteError(c, apiErr, body)
}

// WriteError writes body with apiErr's HTTP status, Retry-After and WWW-Authenticate headers.
func WriteError(c *gin.Context, apiErr *apierror.Error, body any) {
	SetRetryAfter(c, apiErr.RetryAfter)
	SetChallenge(c, GetHTTPStatus(apiErr))
	writeJSONBody(c, GetHTTPStatus(apiErr), jsonapi.MustMarshal(body))
}

// SetChallenge sets WWW-Authenticate on a 401 response, unless the handler has already set it.
func SetChallenge(c *gin.Context, status int) {
	if status == http.StatusUnauthorized && c.Writer.Header().Get("WWW-Authenticate") == "" {
		c.Header("WWW-Authenticate", "Bearer")
	}
}

// SetRetryAfter sets the Retry-After header if wait is positive.
func SetRetryAfter(c *gin.Context, wait time.Duration) {
	if wait > 0 {
		c.Header("Retry-After", strconv.Itoa(int(math.Ceil(wait.Seconds()))))
	}
}

// ToAPIError converts err to an error that is safe to return to the caller. It logs the cause of a server error.
func ToAPIError(log *slog.Logger, route string, err error) *apierror.Error {
	if apiErr := apierror.From(err); apiErr != nil {
		return apiErr
	}
	apiErr := storeerror.Classify(err)
	switch {
	case apiErr == nil:
		log.Error("request failed", "route", route, "error", err)
		return apierror.New(apierror.KindInternal, "internal_error", "Internal server error")
	case apiErr == storeerror.ErrUnavailable && !errors.Is(err, limits.ErrCircuitOpen): // the circuit breaker logs its own state
		log.Warn("database unavailable", "route", route, "error", err)
	}
	return apiErr
}
