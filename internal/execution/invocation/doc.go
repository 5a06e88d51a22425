// Package invocation implements the state machine of a tool call, whose state is one row of the invocations table.
//
// # Where to find each step
//
//	admit      Submitter.Submit           submit.go, admit.go
//	authorize  Authorizer.authorizeCall   authorize.go, called by Executor.advanceCall in execute.go
//	reserve    Store.applyBudgets         budget.go
//	approve    Approvals                  approval_request.go, approval_decision.go
//	claim      Store.claimCall            claim.go, lease.go
//	send       Executor.sendCall          send.go
//	elicit     elicitor.Elicit            elicitor.go, input.go; the call remains executing
//	poll       Executor.pollTask          task.go, task_poll.go; only if the upstream responds with a task
//	report     Submitter.ReportOutcome    client_call.go; replaces send for a coding agent's own tool
//	complete   Store.completeCall         complete.go, terminal_result.go
//	respond    Submitter.WriteResults     write_result.go, handle.go
//
// An entry point calls Submit, which commits a pending row and starts the invocation's workflow.
// The workflow's activities call the Executor, which authorizes the call again before every claim.
//
// # State machine
//
//	From               To                 Cause
//	pending            executing          allowed, and claimed in the same commit
//	pending            awaiting_approval  a policy requires approval
//	pending            authorized         allowed, but pinned to another worker's task queue
//	pending            deferred           allowed, but its runtime is not ready
//	pending            rate_limited       a rate limit or a limit on waiting calls is reached
//	awaiting_approval  awaiting_approval  a vote, an edit or a reminder
//	awaiting_approval  authorized         every quorum is met
//	awaiting_approval  denied, expired    declined, or its deadline has passed
//	authorized         deferred           its runtime is not ready
//	authorized         executing          claimed
//	deferred           executing          claimed
//	executing          executing          claimed again after its lease expired, only if the provider deduplicates
//	executing          succeeded, failed  the upstream responded; failed with outcome_unknown if it may have run without a response
//	executing          cancelled          the caller cancelled the call's task, and the upstream confirmed it
//	executing          denied             the egress rules rejected the destination
//
// Before its claim, a call can also become denied (by authorization), cancelled (by its caller, a revocation or a failed
// workflow start) or failed (by a credential, runtime or internal error). A charge has no claim: it completes in the
// transaction that transfers the coins. After a restore, MarkRestored moves open calls to executing without a claim token.
//
// # Guarantees
//
// Each transition is one batch that starts with a compare-and-set and includes its audit event (transition.go).
// No request is sent before a claim has committed. The terminal state commits together with its tool.result delivery.
package invocation
