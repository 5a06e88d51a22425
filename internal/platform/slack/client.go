// Package slack is a client for the parts of Slack's Web API and Socket Mode that approvals use. All requests use the egress transport.
package slack

import (
	"context"
	_ "embed"
	"encoding/json/v2"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
)

// DefaultAPIURL is the base URL of the Web API.
const DefaultAPIURL = "https://slack.com/api"

const (
	requestTimeout   = 10 * time.Second
	maxResponseBytes = 1 << 20
)

// Manifest is the app manifest from which a company creates its Slack app.
//
//go:embed manifest.json
var Manifest string

// Client calls the Web API with one token.
type Client struct {
	Egress *egress.Client
	APIURL string
	Token  string
}

// Error describes a failed request. It contains no token and no URL path.
type Error struct {
	Message    string
	Code       string        // Slack's error code, or "" if Slack returned none
	RetryAfter time.Duration // from the Retry-After header
}

func (e *Error) Error() string { return e.Message }

// IsTokenError reports whether every request fails until the token is replaced or the app is reinstalled.
func (e *Error) IsTokenError() bool {
	return slices.Contains([]string{"invalid_auth", "not_authed", "account_inactive", "token_revoked", "token_expired", "not_allowed_token_type", "missing_scope"}, e.Code)
}

// IsTransient reports whether an identical request may succeed later.
func (e *Error) IsTransient() bool {
	return slices.Contains([]string{"", "ratelimited", "rate_limited", "internal_error", "fatal_error", "service_unavailable", "request_timeout"}, e.Code)
}

var errorCodePattern = regexp.MustCompile(`^[a-z_]{1,64}$`)

// sendPost returns the body of an HTTP 200 response. An error is an *Error.
func (c Client) sendPost(ctx context.Context, target string, header http.Header, body []byte) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	request, err := egress.NewRequest(ctx, http.MethodPost, target, body, nil, header)
	if err != nil {
		return nil, &Error{Message: err.Error()}
	}
	response, err := c.Egress.Do(request)
	if err != nil {
		return nil, &Error{Message: err.Error()}
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		seconds, _ := strconv.ParseUint(response.Header.Get("Retry-After"), 10, 16)
		return nil, &Error{Message: fmt.Sprintf("Slack returned HTTP %d", response.StatusCode), RetryAfter: time.Duration(seconds) * time.Second}
	}
	if body, err = egress.ReadBody(response, maxResponseBytes); err != nil {
		return nil, &Error{Message: "Slack's response was incomplete or too large"}
	}
	return body, nil
}

// callMethod sends parameters as a form, which every method accepts. An error is an *Error.
func callMethod[T any](ctx context.Context, c Client, method string, parameters url.Values) (result T, _ error) {
	header := http.Header{"Authorization": {"Bearer " + c.Token}, "Content-Type": {"application/x-www-form-urlencoded"}}
	body, err := c.sendPost(ctx, strings.TrimSuffix(c.APIURL, "/")+"/"+method, header, []byte(parameters.Encode()))
	if err != nil {
		return result, err
	}
	var status struct {
		OK   bool   `json:"ok"`
		Code string `json:"error"`
	}
	switch err := json.Unmarshal(body, &status); {
	case err == nil && status.OK && json.Unmarshal(body, &result) == nil:
		return result, nil
	case errorCodePattern.MatchString(status.Code):
		return result, &Error{Code: status.Code, Message: fmt.Sprintf("Slack returned %s for %s", status.Code, method)}
	default:
		return result, &Error{Message: "Slack returned an invalid response for " + method}
	}
}

// FetchTeamID returns the ID of the workspace that the bot token belongs to.
func (c Client) FetchTeamID(ctx context.Context) (string, error) {
	result, err := callMethod[struct {
		TeamID string `json:"team_id"`
	}](ctx, c, "auth.test", nil)
	return result.TeamID, err
}

// MessageID identifies a posted message.
type MessageID struct {
	ConversationID string `json:"channel"`
	Timestamp      string `json:"ts"`
}

// PostMessage posts message to a conversation or, for a user ID, as a direct message.
func (c Client) PostMessage(ctx context.Context, recipient string, message Message) (MessageID, error) {
	return callMethod[MessageID](ctx, c, "chat.postMessage", message.toForm(recipient))
}

// PostReply posts message in the thread of parent, and also shows it in the conversation.
func (c Client) PostReply(ctx context.Context, parent MessageID, message Message) error {
	form := message.toForm(parent.ConversationID)
	form.Set("thread_ts", parent.Timestamp)
	form.Set("reply_broadcast", "true")
	_, err := callMethod[struct{}](ctx, c, "chat.postMessage", form)
	return err
}

// UpdateMessage replaces the content of a message.
func (c Client) UpdateMessage(ctx context.Context, id MessageID, message Message) error {
	form := message.toForm(id.ConversationID)
	form.Set("ts", id.Timestamp)
	_, err := callMethod[struct{}](ctx, c, "chat.update", form)
	return err
}

// RespondToClick shows message only to the user who clicked. It sends no token.
func (c Client) RespondToClick(ctx context.Context, click Click, message Message) error {
	_, err := c.sendPost(ctx, click.ResponseURL, http.Header{"Content-Type": {"application/json"}}, jsonapi.MustMarshal(struct {
		Message
		ResponseType    string `json:"response_type"`
		ReplaceOriginal bool   `json:"replace_original"`
	}{Message: message, ResponseType: "ephemeral"}))
	return err
}
