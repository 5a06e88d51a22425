package notify

import (
	"context"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/slack"
)

// SlackAppKind is the kind of a channel whose messages have Approve and Decline buttons.
const SlackAppKind = "slack_app"

const (
	botTokenPrefix = "xoxb-"
	appTokenPrefix = "xapp-"
)

// SlackSettings are the fields that only a Slack app has.
type SlackSettings struct {
	SlackChannel     string   `json:"slackChannel,omitzero" validate:"max=100"` // the ID or name of the Slack channel to post in
	BotTokenSecretID ids.UUID `json:"botTokenSecretId,omitzero"`
	AppTokenSecretID ids.UUID `json:"appTokenSecretId,omitzero"`
}

// SlackTokens are write-only. Each is stored as a new version of the secret in SlackSettings, or as a new secret if there is none.
type SlackTokens struct {
	BotToken string `json:"botToken,omitzero" validate:"max=500"`
	AppToken string `json:"appToken,omitzero" validate:"max=500"`
}

// applyKindSettings validates the settings that depend on c.Kind. For a Slack app it stores tokens, and sets the IDs of their secrets in c.
func (s *Service) applyKindSettings(ctx context.Context, tx pgx.Tx, actor access.Actor, c *Channel, url string, tokens SlackTokens) error {
	switch {
	case c.Kind != SlackAppKind && (c.SlackSettings != SlackSettings{} || tokens != SlackTokens{}):
		return apierror.InvalidField("kind", "must be slack_app for a channel with slackChannel or Slack tokens")
	case c.Kind != SlackAppKind:
		return nil
	case !actor.IsAdmin():
		return apierror.Forbidden("Only a company admin can configure a Slack app, because its workspace authenticates approvers")
	case url != "" || c.URLSecretID != "":
		return apierror.InvalidField("url", "must be empty for a Slack app")
	case strings.TrimSpace(c.SlackChannel) == "":
		return apierror.InvalidField("slackChannel", "is required")
	}
	for _, token := range []struct {
		field, prefix, value string
		secretID             *ids.UUID
	}{{"botToken", botTokenPrefix, tokens.BotToken, &c.BotTokenSecretID}, {"appToken", appTokenPrefix, tokens.AppToken, &c.AppTokenSecretID}} {
		var err error
		switch value := strings.TrimSpace(token.value); {
		case value == "" && *token.secretID != "":
			err = secrets.RequireOwnership(ctx, tx, actor, []secrets.Ref{{ID: *token.secretID}})
		case !strings.HasPrefix(value, token.prefix):
			err = apierror.InvalidField(token.field, "must be a token that starts with "+token.prefix)
		case *token.secretID != "":
			_, err = secrets.AddVersion(ctx, tx, s.Keys, actor, *token.secretID, value)
		default:
			*token.secretID = ids.New()
			_, err = secrets.Add(ctx, tx, s.Keys, actor, *token.secretID, secrets.NewSecret{
				Fields: secrets.Fields{Name: secrets.GenerateName(c.Name, token.field, *token.secretID)}, Value: secrets.Value{Value: value}, Provider: "local_encrypted",
			})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// newSlackClient returns a client with the latest version of a secret. A value without tokenPrefix is never sent to Slack.
func (s *Service) newSlackClient(ctx context.Context, companyID, secretID ids.UUID, tokenPrefix string) (slack.Client, error) {
	token, err := s.readSecret(ctx, s.Pool, companyID, secretID)
	if err != nil {
		return slack.Client{}, err
	}
	if !strings.HasPrefix(token, tokenPrefix) {
		return slack.Client{}, &slack.Error{Code: "not_authed", Message: "The secret contains no token that starts with " + tokenPrefix}
	}
	return slack.Client{Egress: s.Egress, APIURL: s.SlackAPIURL, Token: token}, nil
}

// ListSlackAppAlerts returns an alert for each enabled Slack app of the company whose token or socket does not work.
func (s *Service) ListSlackAppAlerts(ctx context.Context, companyID ids.UUID) ([]ActiveAlert, error) {
	rows, _ := s.Pool.Query(ctx, `SELECT id, name, `+appErrorSQL+` FROM notification_channels WHERE company_id = $1 AND `+appErrorSQL+` <> ''`, companyID)
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (ActiveAlert, error) {
		var id ids.UUID
		var name, appError string
		err := row.Scan(&id, &name, &appError)
		return ActiveAlert{Path: "/notifications/" + string(id), Alert: Alert{
			Reason: "slack_app_failing", SubjectIDs: []string{string(id)}, Message: fmt.Sprintf("The Slack app %q does not work: %s", name, appError),
		}}, err
	})
}

// appErrorSQL is Channel.AppError for a row of notification_channels.
const appErrorSQL = `CASE WHEN enabled THEN coalesce(nullif(bot_token_error, ''), socket_error) ELSE '' END`
