package apierror

// Kind classifies an Error. Package api/route maps each Kind to an HTTP status.
type Kind string

// The kinds of error.
const (
	KindInvalid          Kind = "invalid"            // the request is malformed
	KindUnauthenticated  Kind = "unauthenticated"    // the credential is missing or not valid
	KindForbidden        Kind = "forbidden"          // the actor lacks a permission
	KindNotFound         Kind = "not_found"          // the object does not exist, or the actor may not see it
	KindMethodNotAllowed Kind = "method_not_allowed" // the path does not support the method
	KindCanceled         Kind = "canceled"           // the client canceled the request
	KindConflict         Kind = "conflict"           // the object's current state does not permit the request
	KindTooLarge         Kind = "too_large"          // the request exceeds a size limit
	KindUnprocessable    Kind = "unprocessable"      // the request is well formed but semantically invalid
	KindRateLimited      Kind = "rate_limited"       // a rate limit or quota is exhausted
	KindInBand           Kind = "in_band"            // the protocol reports the error inside a successful response
	KindInternal         Kind = "internal"           // Toolgate failed unexpectedly
	KindUpstream         Kind = "upstream"           // an upstream server or identity provider failed
	KindUnavailable      Kind = "unavailable"        // a dependency is down, or the process is overloaded
	KindTimeout          Kind = "timeout"            // an operation did not finish before its deadline
)

// IsServerError reports whether the cause is Toolgate or one of its dependencies, and not the request.
func (k Kind) IsServerError() bool {
	return k == KindInternal || k == KindUpstream || k == KindUnavailable || k == KindTimeout
}
