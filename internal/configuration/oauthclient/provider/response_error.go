package provider

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

// Codes of the API errors that this package returns.
const (
	CodeUnavailable = "oauth_provider_unavailable" // a retry may succeed
	CodeDiscovery   = "oauth_discovery_failed"
	CodeRejected    = "oauth_provider_refused" // Details is an ErrorDetails, if the provider returned an error code or a message
)

var (
	// invalidGrantCodes are the codes of RFC 6749, OpenID Connect, Slack and Supabase that require a new authorization.
	invalidGrantCodes = strings.Fields(`invalid_grant invalid_token interaction_required login_required consent_required
		token_expired token_revoked session_not_found session_expired`)
	// invalidGrantPattern matches a code or a message with the meaning of invalidGrantCodes, such as bad_refresh_token or "refresh_token is invalid".
	invalidGrantPattern = regexp.MustCompile(`(?i)(bad|invalid|expired|revoked|unknown|no such)[ _]refresh[ _]?token|` +
		`refresh[ _]?token([ _](is|has|was|been|already))*[ _](invalid|expired|revoked|used|not[ _](found|valid))`)
)

// ErrorDetails contains the OAuth error code that the provider returned.
type ErrorDetails struct {
	Code           string `json:"providerError"`
	isInvalidGrant bool
}

func getErrorDetails(err error) (details ErrorDetails) {
	if apiErr := apierror.From(err); apiErr != nil {
		details, _ = apiErr.Details.(ErrorDetails)
	}
	return details
}

// GetErrorCode returns the provider's OAuth error code in err, or "".
func GetErrorCode(err error) string { return getErrorDetails(err).Code }

// IsInvalidGrant reports whether err, an error of RefreshToken, means that the refresh token will never be accepted again.
func IsInvalidGrant(err error) bool { return getErrorDetails(err).isInvalidGrant }

// IsRejection reports whether the provider responded with an error that a retry will not fix.
func IsRejection(err error) bool { return hasCode(err, CodeRejected) }

func hasCode(err error, code string) bool {
	apiErr := apierror.From(err)
	return apiErr != nil && apiErr.Code == code
}

// newUpstreamError redacts and truncates the message, since it includes text from the provider.
func newUpstreamError(code, format string, args ...any) *apierror.Error {
	return apierror.New(apierror.KindUpstream, code, "%.1000s", redact.RedactText(fmt.Sprintf(format, args...)))
}

// toError returns the error in the response with sentSecrets scrubbed, or nil.
func (r httpResponse) toError(operation string, sentSecrets ...string) error {
	code, description := r.parseError()
	switch {
	case r.status >= 500, r.status == http.StatusTooManyRequests, r.status == http.StatusRequestTimeout, code == "temporarily_unavailable", code == "server_error":
		return newUpstreamError(CodeUnavailable, "The provider responded to %s with HTTP %d", operation, r.status)
	case code != "" || description != "":
		isInvalidGrant := slices.Contains(invalidGrantCodes, code) || invalidGrantPattern.MatchString(code+"\n"+description)
		scrubber := redact.NewScrubber(sentSecrets)
		code = fmt.Sprintf("%.100s", strings.ReplaceAll(scrubber.ScrubText(code), "\x00", ""))
		return newUpstreamError(CodeRejected, "The provider rejected %s with %s %.600q", operation, cmp.Or(code, fmt.Sprint("HTTP ", r.status)), scrubber.ScrubText(description)).
			WithDetails(ErrorDetails{code, isInvalidGrant})
	case r.status/100 != 2:
		return newUpstreamError(CodeRejected, "The provider rejected %s with HTTP %d", operation, r.status)
	}
	return nil
}

// parseError returns the error code and message in the body. Some providers return an error with HTTP 200, with other field names
// than those of RFC 6749, or as plain text.
func (r httpResponse) parseError() (code, description string) {
	var fields, nestedFields map[string]jsontext.Value
	isObject := json.Unmarshal(r.body, &fields) == nil
	if json.Unmarshal(fields["error"], &nestedFields) == nil && len(nestedFields) > 0 {
		fields = nestedFields
	}
	findString := func(names ...string) (value string) {
		for _, name := range names {
			value = cmp.Or(value, jsonapi.GetString(fields[name]))
		}
		return value
	}
	switch text := bytes.TrimSpace(r.body); {
	case r.status/100 == 2 && findString("error") == "":
		return "", ""
	case !isObject && !bytes.HasPrefix(text, []byte("<")) && len(text) < 1000:
		return "", string(text)
	}
	return findString("error", "error_code", "code"), findString("error_description", "message", "msg", "detail")
}
