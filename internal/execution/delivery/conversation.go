package delivery

import (
	"context"
	"encoding/json/jsontext"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/auth/identity"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/telemetry"
	"toolgate/internal/platform/usage"
)

// NewConversation is the input of CreateConversation.
type NewConversation struct {
	Kind    string     `json:"kind" validate:"oneof=direct group"`
	AgentID ids.UUID   `json:"agentId" validate:"required"`
	UserIDs []ids.UUID `json:"userIds" validate:"min=1,max=1000,unique,dive,required"`
}

// Conversation is a message thread between users and one agent. In a direct conversation, the agent's calls act for its only user.
type Conversation struct {
	ID        ids.UUID `json:"id"`
	CompanyID ids.UUID `json:"companyId"`
	NewConversation
	CreatedAt time.Time `json:"createdAt"`
}

var conversationColumns = db.ListColumns[Conversation]("conversations")

// CreateConversation creates a conversation. If in.UserIDs does not contain the actor, it requires an admin.
func (s *Service) CreateConversation(ctx context.Context, actor access.Actor, in NewConversation) (Conversation, error) {
	if in.Kind == "direct" && len(in.UserIDs) != 1 {
		return Conversation{}, apierror.InvalidField("userIds", "must name exactly one user in a direct conversation")
	}
	if !slices.Contains(in.UserIDs, actor.UserID) {
		if err := access.Admin.Check(actor); err != nil {
			return Conversation{}, err
		}
	}
	return audit.ChangeState(ctx, s.Pool, actor, "conversation.created", func(tx pgx.Tx, entry *audit.Entry) (Conversation, error) {
		if err := identity.RequireUsers(ctx, tx, actor.CompanyID, "userIds", in.UserIDs...); err != nil {
			return Conversation{}, err
		}
		if err := usage.NewConversationLimit(s.Limits).Add(ctx, tx, usage.Owner{CompanyID: actor.CompanyID, CallerID: actor.UserID}, 0); err != nil {
			return Conversation{}, err
		}
		*entry = audit.Entry{ID: ids.New(), AgentID: in.AgentID, After: in}
		return db.QueryOne[Conversation](ctx, tx, "Agent", `
			INSERT INTO conversations (id, company_id, kind, agent_id, user_ids, created_by_user_id)
			SELECT $3, company_id, $4, id, $5, $6 FROM agents WHERE company_id = $1 AND id = $2 RETURNING `+conversationColumns,
			actor.CompanyID, in.AgentID, entry.ID, in.Kind, in.UserIDs, actor.UserID)
	})
}

// NewMessage is the input of PostMessage. Its ID is the conversation's.
type NewMessage struct {
	jsonapi.ByID
	Text string `json:"text" validate:"notblank,max=100000"`
}

// PostedMessage is the result of PostMessage.
type PostedMessage struct {
	DeliveryID string `json:"deliveryId"`
}

// Message is the data of a message delivery.
type Message struct {
	ConversationID ids.UUID          `json:"conversation_id"`
	UserID         ids.UUID          `json:"user_id"`
	Text           string            `json:"text"`
	Error          *invocation.Error `json:"error,omitzero"` // set, with an empty Text, if the stored text is corrupt
}

// PostMessage creates a delivery of a message to the conversation's agent. The actor must be one of its users.
func (s *Service) PostMessage(ctx context.Context, actor access.Actor, in NewMessage) (PostedMessage, error) {
	conversation, err := db.QueryOne[Conversation](ctx, s.Pool, "Conversation", `SELECT `+conversationColumns+` FROM conversations WHERE company_id = $1 AND id = $2`, actor.CompanyID, in.ID)
	if err != nil {
		return PostedMessage{}, err
	}
	if !slices.Contains(conversation.UserIDs, actor.UserID) {
		return PostedMessage{}, apierror.Forbidden("Only the users in a conversation can post to it")
	}
	posted := PostedMessage{DeliveryID: ids.NewDelivery()}
	shouldPush, err := audit.ChangeState(ctx, s.Pool, actor, "conversation.message_posted", func(tx pgx.Tx, entry *audit.Entry) (bool, error) {
		*entry = audit.Entry{ID: conversation.ID, AgentID: conversation.AgentID, After: posted}
		if _, err := db.QueryOne[struct{ ID ids.UUID }](ctx, tx, "Conversation", `UPDATE conversations SET last_active_at = now() WHERE id = $1 RETURNING id`, conversation.ID); err != nil {
			return false, err
		}
		sealedText := s.Keys.Seal(posted.DeliveryID, []byte(in.Text))
		if err := usage.NewMessageLimit(s.Limits).Add(ctx, tx, usage.Owner{CompanyID: actor.CompanyID, CallerID: actor.UserID}, len(sealedText)); err != nil {
			return false, err
		}
		return db.QueryValue[bool](ctx, tx, `
			INSERT INTO deliveries (id, company_id, agent_id, user_id, type, conversation_id, sealed_text, push_due_at)
			VALUES ($1, $2, $3, $4, 'message', $5, $6, (SELECT now() FROM agent_webhooks WHERE agent_id = $3)) RETURNING push_due_at IS NOT NULL`,
			posted.DeliveryID, actor.CompanyID, conversation.AgentID, actor.UserID, conversation.ID, sealedText)
	})
	if err != nil {
		return PostedMessage{}, err
	}
	s.Hub.Publish(invocation.GetInboxKey(conversation.AgentID), nil)
	if shouldPush {
		if err := s.Workflows.StartDelivery(ctx, posted.DeliveryID); err != nil {
			s.Log.Warn("delivery workflow not started; the reconciler will start it", "delivery", posted.DeliveryID, "error", err)
		}
	}
	return posted, nil
}

func (s *Service) unsealMessage(row deliveryRow) (jsontext.Value, error) {
	text, err := s.Keys.Unseal(row.ID, row.SealedText)
	message := Message{ConversationID: row.ConversationID, UserID: row.UserID, Text: string(text)}
	if err != nil {
		s.Log.Error("stored message is unreadable", "delivery", row.ID, "error", err)
		telemetry.CountPermanentError("delivery")
		message.Error = &invocation.Error{Code: "message_unreadable", Message: "The stored text of this message is corrupt and cannot be read."}
	}
	return jsonapi.Marshal(message)
}

// ApplyReplyContext sets call.InReplyTo to deliveryID, which must be a delivery to the calling agent.
// If the delivery belongs to a direct conversation, it also sets call.ConversationID and call.Caller.UserID.
func (s *Service) ApplyReplyContext(ctx context.Context, call *invocation.Request, deliveryID string) error {
	direct, err := db.QueryOne[struct{ ID, UserID ids.UUID }](ctx, s.Pool, "Delivery", `
		SELECT c.id, c.user_ids[1] AS user_id
		FROM deliveries d LEFT JOIN conversations c ON c.id = d.conversation_id AND c.kind = 'direct'
		WHERE d.company_id = $1 AND d.agent_id = $2 AND d.id = $3`, call.Caller.CompanyID, call.Caller.AgentID, deliveryID)
	switch {
	case apierror.IsNotFound(err):
		return apierror.New(apierror.KindUnprocessable, "unknown_delivery", "in_reply_to_delivery_id is not a delivery to this agent")
	case err != nil:
		return err
	case direct.ID != "" && call.Caller.UserID != "" && call.Caller.UserID != direct.UserID:
		return apierror.New(apierror.KindUnprocessable, "conflicting_person", "The run and the conversation are for different users")
	case direct.ID != "":
		call.ConversationID, call.Caller.UserID = direct.ID, direct.UserID
	}
	call.InReplyTo = deliveryID
	return nil
}
