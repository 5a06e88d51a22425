package workflows

// The workflow type names, schedule IDs and workflow ID prefixes. Their values must not change, even where they differ from
// the Go identifiers: the histories of waiting workflows, existing schedules, metric labels and span names contain them.
const (
	InvocationName         = "Invocation"
	ReconcileName          = "Reconcile"
	DeliveryName           = "Delivery"
	NotificationsName      = "Channel"
	RuntimeCommandName     = "Errand"
	AlertsName             = "Attention"
	SealAuditName          = "SealAudit"
	RetentionName          = "Retention"
	RefreshConnectionsName = "Upkeep"
	CallStatsName          = "Tally"

	ReconcileSchedule          = "reconcile"
	AlertsSchedule             = "attention"
	SealAuditSchedule          = "seal-audit"
	RetentionSchedule          = "retention"
	RefreshConnectionsSchedule = "upkeep"
	CallStatsSchedule          = "tally"

	NotificationsIDPrefix  = "channel-"
	RuntimeCommandIDPrefix = "errand-"
)
