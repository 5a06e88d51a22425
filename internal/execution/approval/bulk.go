package approval

import (
	"context"
	"log/slog"

	"golang.org/x/sync/errgroup"

	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
)

const (
	// MaxBulkRequests is the maximum length of BulkInput.Requests.
	MaxBulkRequests = 500
	// bulkConcurrency leaves most of the database pool to other requests.
	bulkConcurrency = 4
)

// BulkInput is the input of DecideMany.
type BulkInput struct {
	Decision string     `json:"decision" validate:"oneof=approve decline"`
	Reason   string     `json:"reason" validate:"max=4000"` // of a decline; each agent receives it
	Requests []BulkItem `json:"requests" validate:"min=1,max=500,dive"`
}

// BulkItem identifies a request, and the arguments that the approver saw.
type BulkItem struct {
	ID            ids.UUID `json:"id" validate:"required"`
	ArgumentsHash string   `json:"argumentsHash" validate:"required,max=200"`
}

// BulkItemResult has either the Status of a request after the decision, or the Code and Error of the decision's failure.
type BulkItemResult struct {
	ID              ids.UUID `json:"id"`
	Scope           string   `json:"scope,omitzero"`
	Status          string   `json:"status,omitzero"` // approved, rejected, or pending if ApprovalsNeeded more users must approve
	ApprovalsNeeded int      `json:"approvalsNeeded,omitzero"`
	Code            string   `json:"code,omitzero"`
	Error           string   `json:"error,omitzero"`
}

// BulkResult has one result for each of BulkInput.Requests, in the same order.
type BulkResult struct {
	Results        []BulkItemResult `json:"results"`
	SucceededCount int              `json:"succeededCount"`
	FailedCount    int              `json:"failedCount"`
}

// DecideMany applies one decision to each request in its own transaction, so a failure affects no other request. It does not wait for approved calls.
func (s *Service) DecideMany(ctx context.Context, actor access.Actor, in BulkInput) (out BulkResult, err error) {
	if in.Decision == "approve" && in.Reason != "" {
		return out, apierror.InvalidField("reason", "applies only to the decision decline")
	}
	out.Results = make([]BulkItemResult, len(in.Requests))
	var workers errgroup.Group
	workers.SetLimit(bulkConcurrency)
	for i, item := range in.Requests {
		workers.Go(func() error {
			decided, err := s.decideItem(ctx, actor, in, item)
			out.Results[i] = newBulkItemResult(ctx, item.ID, decided, err)
			return nil
		})
	}
	err = workers.Wait()
	for _, result := range out.Results {
		if result.Error != "" {
			out.FailedCount++
		}
	}
	out.SucceededCount = len(out.Results) - out.FailedCount
	return out, err
}

func (s *Service) decideItem(ctx context.Context, actor access.Actor, in BulkInput, item BulkItem) (requestRow, error) {
	if in.Decision == "decline" {
		return s.applyDecision(ctx, actor, item.ID, "rejected", requestRow.checkDecliner, func(r requestRow) error {
			return s.Invocations.Approvals.Decline(ctx, actor, r.InvocationID, item.ArgumentsHash, in.Reason)
		})
	}
	return s.applyDecision(ctx, actor, item.ID, "approved", requestRow.checkDecider, func(r requestRow) error {
		// If the hash differs, Approve reports that instead.
		if current := s.buildItem(actor, r); len(current.Warnings) > 0 && current.CanonicalArgumentsHash == item.ArgumentsHash {
			return apierror.Conflict("needs_review", "The request must be approved by itself, because it has warnings: %s", current.FormatWarnings())
		}
		return s.Invocations.Approvals.Approve(ctx, actor, r.InvocationID, item.ArgumentsHash, nil, nil)
	})
}

func newBulkItemResult(ctx context.Context, id ids.UUID, decided requestRow, err error) BulkItemResult {
	result := BulkItemResult{ID: id, Scope: decided.Scope}
	switch apiErr := apierror.From(err); {
	case apiErr != nil:
		result.Code, result.Error = apiErr.Code, apiErr.Message
	case err != nil:
		if ctx.Err() == nil {
			slog.ErrorContext(ctx, "bulk decision failed", "request", id, "error", err)
		}
		result.Code, result.Error = "internal_error", "The decision may not have been recorded. It is safe to send it again"
	case decided.StoredStatus == "pending":
		result.Status, result.ApprovalsNeeded = "pending", decided.ApprovalState.CountApprovalsNeeded(decided.RequestedByUserID)
	default:
		result.Status = decided.StoredStatus
	}
	return result
}
