package route

import (
	"cmp"
	"net/http"

	"toolgate/internal/platform/apierror"
)

var httpStatusByKind = map[apierror.Kind]int{
	apierror.KindInvalid:          http.StatusBadRequest,
	apierror.KindUnauthenticated:  http.StatusUnauthorized,
	apierror.KindForbidden:        http.StatusForbidden,
	apierror.KindNotFound:         http.StatusNotFound,
	apierror.KindMethodNotAllowed: http.StatusMethodNotAllowed,
	apierror.KindCanceled:         http.StatusRequestTimeout,
	apierror.KindConflict:         http.StatusConflict,
	apierror.KindTooLarge:         http.StatusRequestEntityTooLarge,
	apierror.KindUnprocessable:    http.StatusUnprocessableEntity,
	apierror.KindRateLimited:      http.StatusTooManyRequests,
	apierror.KindInBand:           http.StatusOK,
	apierror.KindUpstream:         http.StatusBadGateway,
	apierror.KindUnavailable:      http.StatusServiceUnavailable,
	apierror.KindTimeout:          http.StatusGatewayTimeout,
}

// GetHTTPStatus returns the HTTP status for err's Kind. KindInternal and any unknown Kind map to 500.
func GetHTTPStatus(err *apierror.Error) int {
	return cmp.Or(httpStatusByKind[err.Kind], http.StatusInternalServerError)
}
