package mcpproto

import "encoding/json/jsontext"

// The methods of resource subscriptions. ModernRevision replaces the first two with subscriptions/listen.
const (
	MethodSubscribe       = "resources/subscribe"
	MethodUnsubscribe     = "resources/unsubscribe"
	ResourceUpdatedMethod = "notifications/resources/updated"
	AcknowledgedMethod    = "notifications/subscriptions/acknowledged"
)

// ResourceParams is the params of a message about one resource.
type ResourceParams struct {
	URI string `json:"uri"`
}

// NotificationFilter selects the notifications of a subscriptions/listen request.
type NotificationFilter struct {
	ListChangedFilter
	ResourceURIs []string `json:"resourceSubscriptions,omitempty"`
}

// SubscriptionMessage is the params of a notification for a subscriptions/listen request, or the result that ends that request.
type SubscriptionMessage struct {
	ResultType    string              `json:"resultType,omitzero"`
	Notifications *NotificationFilter `json:"notifications,omitzero"`
	URI           string              `json:"uri,omitzero"`
	Meta          SubscriptionMeta    `json:"_meta"`
}

// SubscriptionMeta has the ID of a subscriptions/listen request.
type SubscriptionMeta struct {
	SubscriptionID jsontext.Value `json:"io.modelcontextprotocol/subscriptionId"`
}
