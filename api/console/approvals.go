package console

import (
	"crypto/sha256"
	"encoding/json/jsontext"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"toolgate/internal/execution/approval"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/pubsub"
	"toolgate/internal/policy"
)

const (
	requestsPerPage  = 20
	requestsPerTable = 200
	// maxPolledRequests limits the displayed requests that one poll checks for changes.
	maxPolledRequests = 60
	// pollTimeout is the maximum duration of a long poll. It is below the usual timeouts of reverse proxies.
	pollTimeout = 25 * time.Second
	// minPollInterval is the minimum time between two database reads of one poll.
	minPollInterval = 200 * time.Millisecond
	// minSearchPollInterval replaces minPollInterval for a search, which reads every pending request.
	minSearchPollInterval = 2 * time.Second
)

type approvalHandler struct{ approvals *approval.Service }

func (h approvalHandler) listEndpoints() []endpoint {
	const itemPath = "/approvals/{actionRequestId}"
	return []endpoint{
		newPage("/", h.showApprovals),
		newPage("/approvals", h.showApprovals),
		newPage("/news", h.pollUpdates),
		newPost("/approvals/decisions", newResultRenderer("bulk-result", "Approvals", h.approvals.DecideMany)),
		newPage(itemPath, func(rc *requestContext) error { return h.showCard(rc, "approval", nil) }),
		newActionFunc(itemPath+"/approve", h.approvals.Approve, h.respondAfterDecision, requireObjectArguments),
		newActionFunc(itemPath+"/decline", h.approvals.Decline, h.respondAfterDecision),
		newActionFunc(itemPath+"/trust", h.approvals.Promote, h.respondAfterDecision),
		newActionFunc(itemPath+"/reveal", h.approvals.RevealArguments, func(rc *requestContext, out approval.RevealedArguments) error {
			return h.showCard(rc, "card-fragment", &out)
		}),
	}
}

// requestCard is the data of the "card" template: one action request, as the current user sees it.
type requestCard struct {
	approval.RequestView
	Page         *requestContext
	IsExpanded   bool // set for a detail view, which shows the result expanded
	CanPromote   bool
	TrustOptions approval.TrustOptions
}

// IsUnresolved reports whether the request's status can still change.
func (c requestCard) IsUnresolved() bool { return c.ResolvedAt == nil }

// GetRevision changes with each vote, edit or escalation of a pending request, and not with a reminder.
func (c requestCard) GetRevision() string {
	return fmt.Sprint(c.CanonicalArgumentsHash, len(c.Approvals), len(c.AwaitedUserIDs))
}

// GetBulkItem returns the value of the card's checkbox.
func (c requestCard) GetBulkItem() approval.BulkItem {
	return approval.BulkItem{ID: c.ID, ArgumentsHash: c.CanonicalArgumentsHash}
}

// GetURL returns the absolute URL of the request's page.
func (c requestCard) GetURL() string {
	return c.Page.renderer.authenticator.PublicURL + "/approvals/" + string(c.ID)
}

// buildCards returns a card for each request. The trust options need queries for each executed request.
func (h approvalHandler) buildCards(rc *requestContext, requests []approval.RequestView, isDetail bool) (cards []requestCard, err error) {
	canPromote := rc.checkPermission(h.approvals.Promote) == nil
	for _, request := range requests {
		card := requestCard{RequestView: request, Page: rc, IsExpanded: isDetail, CanPromote: canPromote}
		if (canPromote || request.CanDecide) && request.Status == "executed" && request.ReasonCode != policy.ReasonDataFlowApproval { // no trust rule skips a data-flow rule
			if card.TrustOptions, err = h.approvals.GetTrustOptions(rc.Context(), rc.Actor, request.ID); err != nil {
				return nil, err
			}
		}
		cards = append(cards, card)
	}
	return cards, nil
}

func (h approvalHandler) loadCards(rc *requestContext, withFullArguments bool, requestIDs ...ids.UUID) ([]requestCard, error) {
	if err := rc.checkPermission(h.approvals.Get); err != nil {
		return nil, err
	}
	requests, err := h.approvals.GetViews(rc.Context(), rc.Actor, withFullArguments, requestIDs...)
	if err != nil {
		return nil, err
	}
	return h.buildCards(rc, requests, true)
}

func (h approvalHandler) showCard(rc *requestContext, templateName string, revealed *approval.RevealedArguments) error {
	cards, err := h.loadCards(rc, true, rc.getPathID("actionRequestId").ID)
	if err != nil {
		return err
	}
	if len(cards) == 0 {
		return apierror.NotFound("Action request")
	}
	if revealed != nil {
		cards[0].Arguments, cards[0].CanonicalArgumentsHash, cards[0].MaskedFields = revealed.Arguments, revealed.ArgumentsHash, nil
	}
	return rc.renderPage(templateName, "Request for approval", cards[0])
}

// requireObjectArguments rejects edited arguments that are not a JSON object. The API interprets absent or null
// arguments as "no edit", so it would run the original arguments.
func requireObjectArguments(rc *requestContext, form formFields) error {
	if arguments, _ := form["arguments"].(jsontext.Value); rc.hasFormValue("arguments:json") && arguments.Kind() != '{' {
		return apierror.InvalidField("arguments", "must be a JSON object, such as {}")
	}
	return nil
}

func (h approvalHandler) respondAfterDecision[Out any](rc *requestContext, _ Out) error {
	if rc.isScriptRequest() {
		return h.showCard(rc, "card-fragment", nil)
	}
	return rc.redirect("/approvals/"+rc.Gin.Param("actionRequestId"), "")
}

// pollUpdates is a long poll. It responds once the hash of the displayed requests and the queue differs from the query parameter mark.
// Each poll is authenticated separately, so a sign-out or role change takes effect at the next poll.
func (h approvalHandler) pollUpdates(rc *requestContext) error {
	var displayedIDs []ids.UUID
	for rawID := range strings.SplitSeq(rc.GetQueryParam("shown"), ",") {
		if id, err := ids.Parse(rawID); err == nil && len(displayedIDs) < maxPolledRequests {
			displayedIDs = append(displayedIDs, id)
		}
	}
	watcher, shutdown := h.approvals.WatchRequests(rc.Company.ID)
	defer watcher.Close()
	for deadline := time.After(pollTimeout); ; {
		minInterval := time.After(minPollInterval)
		if rc.GetQueryParam("search") != "" {
			minInterval = time.After(minSearchPollInterval)
		}
		list, err := h.loadUpdates(rc, displayedIDs)
		if err != nil {
			return err
		}
		if list.StateHash != rc.GetQueryParam("mark") {
			return rc.renderPage("updates", "Approvals", list)
		}
		select {
		case <-watcher.C:
			<-minInterval
			continue
		case <-time.After(pubsub.FallbackPollInterval):
			continue
		case <-deadline:
		case <-shutdown:
		case <-rc.Context().Done():
		}
		rc.Gin.Status(http.StatusNoContent)
		return nil
	}
}

func (h approvalHandler) loadUpdates(rc *requestContext, displayedIDs []ids.UUID) (list approvalList, err error) {
	if rc.GetQueryParam("queue") != "" {
		if list, err = h.loadApprovalList(rc, approval.QueueFilter{Limit: requestsPerPage}); err != nil {
			return list, err
		}
	}
	remaining, err := h.loadCards(rc, false, slices.DeleteFunc(slices.Clone(displayedIDs), func(id ids.UUID) bool {
		return slices.ContainsFunc(list.Cards, func(c requestCard) bool { return c.ID == id })
	})...)
	if err != nil {
		return list, err
	}
	list.Cards = append(list.Cards, remaining...)
	if list.PendingCount, err = h.approvals.CountPending(rc.Context(), rc.Actor); err != nil {
		return list, err
	}
	state := fmt.Append(nil, list.PendingCount, list.NextCursor)
	for _, card := range list.Cards {
		state = fmt.Append(state, card.ID, card.Status, card.IsUnresolved(), card.GetRevision())
	}
	list.StateHash = fmt.Sprintf("%.8x", sha256.Sum256(state))
	return list, nil
}
