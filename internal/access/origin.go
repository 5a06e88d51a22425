package access

import "context"

// Origin identifies the Slack account and message of an approval decision, for the audit trail.
type Origin struct {
	Type             string `json:"type"`
	TeamID           string `json:"slackTeamId"`
	UserID           string `json:"slackUserId"`
	ConversationID   string `json:"slackChannelId"`
	MessageTimestamp string `json:"slackMessageTs"`
}

type originKey struct{}

// WithOrigin returns a context under which an approval decision is audited with origin.
func WithOrigin(ctx context.Context, origin *Origin) context.Context {
	return context.WithValue(ctx, originKey{}, origin)
}

// GetOrigin returns the value that WithOrigin set, or nil for a decision in the console or the API.
func GetOrigin(ctx context.Context) *Origin {
	origin, _ := ctx.Value(originKey{}).(*Origin)
	return origin
}
