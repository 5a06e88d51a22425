package connectors

import "context"

// Subscription is a caller's subscription to one resource. It outlives the Call that creates it.
type Subscription struct {
	URI string // at the upstream
	// Context is done once the subscription has ended. The connector then unsubscribes at the upstream.
	Context context.Context
	// End cancels Context. The connector calls it when the upstream's session or stream has ended.
	End func()
	// OnUpdate is called for each notifications/resources/updated with URI. It must not block.
	OnUpdate func()
}

// CodeSubscriptionUnsupported is the failure code of a subscription for which the upstream would send no updates.
const CodeSubscriptionUnsupported = "subscription_unsupported"
