package notify

import (
	"context"
	"errors"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/slack"
)

var errNotFullMember = apierror.Forbidden("Only a full member of this Slack workspace can decide a request. Guests, bots and users of other organizations cannot")

// clickedMessage is the request and the channel of a row of slack_messages.
type clickedMessage struct {
	RequestID, ChannelID, CompanyID, BotTokenSecretID ids.UUID
	SlackTeamID                                       string
}

// handleClick applies a click, and reports the result to the user who clicked.
func (s *Service) handleClick(ctx context.Context, click slack.Click) {
	actionID := click.Actions[0].ActionID
	response, isKnown := map[string]string{approveActionID: "Your approval was recorded.", declineActionID: "You declined the request."}[actionID]
	if !isKnown {
		return
	}
	err := s.applyClick(ctx, click)
	if rejection, ok := errors.AsType[*apierror.Error](err); ok {
		response = "Nothing was changed. " + rejection.Message + "."
	} else if err != nil {
		s.Log.Warn("failed to apply a Slack click", "error", err)
		response = "Toolgate could not process the click. Try again, or open the request in Toolgate."
	}
	if err := (slack.Client{Egress: s.Egress}).RespondToClick(ctx, click, newSlackNotice(response)); err != nil {
		s.Log.Warn("failed to respond to a Slack click", "error", err)
	}
}

// applyClick finds the request by the clicked message and not by the button's value, which another app could copy.
func (s *Service) applyClick(ctx context.Context, click slack.Click) error {
	message, err := db.QueryOne[clickedMessage](ctx, s.Pool, "Message", `
		SELECT m.request_id, m.channel_id, n.company_id, n.bot_token_secret_id, n.slack_team_id
		FROM slack_messages m JOIN notification_channels n ON n.id = m.channel_id JOIN companies c ON c.id = n.company_id
		WHERE m.conversation_id = $1 AND m.message_ts = $2 AND $2 <> '' AND n.enabled AND c.status <> 'archived' LIMIT 1`,
		click.Container.ConversationID, click.Container.Timestamp)
	if apierror.IsNotFound(err) {
		return apierror.Conflict("message_unknown", "This message is no longer linked to a request. Open the request in Toolgate")
	} else if err != nil {
		return err
	}
	origin := &access.Origin{Type: "slack", TeamID: message.SlackTeamID, UserID: click.User.ID, ConversationID: click.Container.ConversationID, MessageTimestamp: click.Container.Timestamp}
	actor, err := s.authenticateSlackUser(ctx, message, origin)
	if rejection, ok := errors.AsType[*apierror.Error](err); ok {
		_, auditErr := audit.RecordEvent(ctx, s.Pool, access.NewSystemActor(message.CompanyID), audit.Event{
			Action: "notification_channel.click_rejected", EntityType: "notification_channel", EntityID: string(message.ChannelID), Details: struct {
				Origin  *access.Origin `json:"origin"`
				Problem string         `json:"problem"`
			}{origin, rejection.Message},
		})
		return errors.Join(err, auditErr)
	} else if err != nil {
		return err
	}
	return s.Approvals.DecideInSlack(access.WithOrigin(ctx, origin), actor, message.RequestID, click.Actions[0].Value, click.Actions[0].ActionID == approveActionID)
}

// authenticateSlackUser returns the member who has the email address of origin's Slack user. It reads both anew for each click.
func (s *Service) authenticateSlackUser(ctx context.Context, message clickedMessage, origin *access.Origin) (access.Actor, error) {
	client, err := s.newSlackClient(ctx, message.CompanyID, message.BotTokenSecretID, botTokenPrefix)
	if err != nil {
		return access.Actor{}, err
	}
	if origin.TeamID == "" { // an admin has replaced the bot token since the last message
		if origin.TeamID, err = client.FetchTeamID(ctx); err != nil {
			return access.Actor{}, err
		}
	}
	user, err := client.FetchUser(ctx, origin.UserID)
	if failure, ok := errors.AsType[*slack.Error](err); ok && failure.Code == "user_not_found" || err == nil && !user.IsFullMember(origin.TeamID) {
		return access.Actor{}, errNotFullMember
	} else if err != nil {
		return access.Actor{}, err
	}
	return s.Authenticator.AuthenticateSlackEmail(ctx, message.CompanyID, user.GetConfirmedEmail())
}
