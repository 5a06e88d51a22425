package activities

// The activity type names. Like those in workflows/names.go, their values must not change.
const (
	DecideInvocationName          = "Decide"
	ProcessApprovalName           = "Review"
	DispatchInvocationName        = "Dispatch"
	SendWebhookName               = "Push"
	TrySendWebhookInlineName      = "PushFirst"
	SendNotificationsName         = "Notify"
	EnqueueAlertNotificationsName = "TellConcerns"
	ExecuteRuntimeCommandName     = "RunErrand"
	ReconcileWorkflowsName        = "Reconcile"
	SealAuditName                 = "SealAudit"
	DeleteExpiredRowsName         = "Sweep"
	ListDueConnectionsName        = "DueConnections"
	RefreshConnectionName         = "CheckConnection"
	AggregateCallStatsName        = "Tally"
)

// GetFunctions returns every activity by its type name.
func (a *Activities) GetFunctions() map[string]any {
	return map[string]any{
		DecideInvocationName:          a.DecideInvocation,
		ProcessApprovalName:           a.ProcessApproval,
		DispatchInvocationName:        a.DispatchInvocation,
		SendWebhookName:               a.SendWebhook,
		TrySendWebhookInlineName:      a.TrySendWebhookInline,
		SendNotificationsName:         a.SendNotifications,
		EnqueueAlertNotificationsName: a.EnqueueAlertNotifications,
		ExecuteRuntimeCommandName:     a.ExecuteRuntimeCommand,
		ReconcileWorkflowsName:        a.ReconcileWorkflows,
		SealAuditName:                 a.SealAudit,
		DeleteExpiredRowsName:         a.DeleteExpiredRows,
		ListDueConnectionsName:        a.ListDueConnections,
		RefreshConnectionName:         a.RefreshConnection,
		AggregateCallStatsName:        a.AggregateCallStats,
	}
}
