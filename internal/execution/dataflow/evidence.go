package dataflow

import (
	"context"
	"encoding/json/jsontext"
	"slices"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

const (
	// maxSourcesPerKind bounds the sources that are reported for a holder, for each combination of labels.
	maxSourcesPerKind = 10
	maxMarks          = 50
)

// Source is a tool whose results gave labels to a holder.
type Source struct {
	Labels        []string  `json:"labels"`
	Tool          string    `json:"tool"`          // empty if the reader may not see the calls
	InvocationIDs []string  `json:"invocationIds"` // recent calls, newest first
	ReceivedAt    time.Time `json:"receivedAt"`
	ExpiresAt     time.Time `json:"expiresAt"`
}

// storedSource is a row of held_labels. Its JSON keys must not change.
type storedSource struct {
	HolderID        ids.UUID      `json:"-"`
	Labels          policy.Labels `json:"labels"`
	Scope           string        `json:"scope"`
	IdentityOwnerID ids.UUID      `json:"ownerId"`
	InvocationIDs   []string      `json:"invocationIds"`
	ReceivedAt      time.Time     `json:"receivedAt"`
	ExpiresAt       time.Time     `json:"expiresAt"`
}

func (s storedSource) toSource(reader access.Actor) Source {
	source := Source{Labels: s.Labels.ListNames(), ReceivedAt: s.ReceivedAt, ExpiresAt: s.ExpiresAt}
	if reader.CanSee(s.IdentityOwnerID) {
		source.Tool, source.InvocationIDs = s.Scope, s.InvocationIDs
	}
	return source
}

// listSources returns the most recent unexpired sources of holderIDs, oldest first.
func listSources(ctx context.Context, q db.Querier, companyID ids.UUID, holderIDs ...ids.UUID) ([]storedSource, error) {
	return db.QueryAll[storedSource](ctx, q, `
		SELECT holder_id, labels, scope, identity_owner_id, invocation_ids, received_at, expires_at FROM (
			SELECT *, row_number() OVER (PARTITION BY holder_id, labels ORDER BY received_at DESC) AS recency_rank
			FROM held_labels WHERE company_id = $1 AND holder_id = ANY($2) AND expires_at > now()
		) ranked WHERE recency_rank <= $3 ORDER BY received_at`, companyID, holderIDs, maxSourcesPerKind)
}

// addressOrigin is the untrusted result in which a holder first received an address. Its JSON keys must not change.
type addressOrigin struct {
	AddressHash     int64    `json:"hash,string"`
	InvocationID    string   `json:"invocationId"`
	Scope           string   `json:"scope"`
	IdentityOwnerID ids.UUID `json:"ownerId"`
}

// Evidence is a copy of what a holder had received when approval was requested, so it outlives the labels. It contains no address.
type Evidence struct {
	HolderID ids.UUID        `json:"holderId"`
	Sources  []storedSource  `json:"sources"`
	Origins  []addressOrigin `json:"origins"`
}

// LoadEvidence returns the holder's sources, and the origin of each address in arguments that it first received in untrusted content.
func (l Ledger) LoadEvidence(ctx context.Context, q db.Querier, companyID, holderID ids.UUID, arguments jsontext.Value) (_ *Evidence, err error) {
	evidence := &Evidence{HolderID: holderID}
	if evidence.Sources, err = listSources(ctx, q, companyID, holderID); err != nil {
		return nil, err
	}
	var hashes []int64
	for _, a := range extractAddresses(arguments) {
		hashes = append(hashes, l.hashAddress(holderID, a))
	}
	evidence.Origins, err = db.QueryAll[addressOrigin](ctx, q, `
		SELECT address_hash, invocation_id, scope, identity_owner_id FROM (
			SELECT DISTINCT ON (address_hash) address_hash, invocation_id, scope, identity_owner_id, is_untrusted
			FROM received_addresses, unnest(address_hashes) AS address_hash
			WHERE company_id = $1 AND holder_id = $2 AND address_hash = ANY($3::bigint[]) ORDER BY address_hash, received_at
		) earliest WHERE is_untrusted ORDER BY array_position($3::bigint[], address_hash) LIMIT $4`, companyID, holderID, hashes, maxMarks)
	return evidence, err
}

// Explanation tells an approver what the caller had received.
type Explanation struct {
	HolderID ids.UUID `json:"holderId"`
	Sources  []Source `json:"sources"`
	Marks    []Mark   `json:"untrustedAddresses"`
}

// Mark is an address in a call's arguments that first appeared in untrusted content.
type Mark struct {
	Kind         string `json:"kind"` // email, url, or host if only the host of a URL appeared
	Address      string `json:"address"`
	Tool         string `json:"tool"` // Tool and InvocationID are empty if the reader may not see the call
	InvocationID string `json:"invocationId"`
}

// Explain returns the view of evidence for reader. It marks only addresses in visibleArguments, so it reveals no other.
func (l Ledger) Explain(evidence *Evidence, reader access.Actor, visibleArguments jsontext.Value) *Explanation {
	explanation := &Explanation{HolderID: evidence.HolderID}
	for _, source := range evidence.Sources {
		explanation.Sources = append(explanation.Sources, source.toSource(reader))
	}
	var isPreviousMarked bool
	for _, a := range extractAddresses(visibleArguments) {
		hash := l.hashAddress(evidence.HolderID, a)
		index := slices.IndexFunc(evidence.Origins, func(origin addressOrigin) bool { return origin.AddressHash == hash })
		isRedundant := a.kind == kindHost && isPreviousMarked // a host follows its first URL
		if isPreviousMarked = index >= 0; index < 0 || isRedundant {
			continue
		}
		mark := Mark{Kind: a.kind, Address: a.text}
		if origin := evidence.Origins[index]; reader.CanSee(origin.IdentityOwnerID) {
			mark.Tool, mark.InvocationID = origin.Scope, origin.InvocationID
		}
		explanation.Marks = append(explanation.Marks, mark)
	}
	return explanation
}
