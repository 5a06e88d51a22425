package reporting

import (
	"context"
	"regexp"
	"strings"

	"toolgate/internal/audit"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// maxUnindexedMatches bounds the events that one page's search finds by a field without an index.
const maxUnindexedMatches = 10_000

// matchesText reports whether text, which is in lower case, occurs in the kind as the API returns it or as the console displays it.
func (k eventKind) matchesText(text string) bool {
	names := toLowerAll(k.Action, k.ReasonCode)
	if k.Outcome != string(audit.Unknown) {
		names = append(names, string(audit.NormalizeOutcome(audit.Outcome(k.Outcome), k.ReasonCode)))
	}
	return containsSubstring(names, text) || strings.Contains(wordSeparators.Replace(strings.Join(names, "\n")), text)
}

var wordSeparators = strings.NewReplacer("_", " ", ".", " ")

// searchUncachedNames returns the terms for what nameIndex lacks: users, clients and gateways, the subjects of configuration changes, and IDs.
func (s *Service) searchUncachedNames(ctx context.Context, query eventQuery, kinds eventKinds, search string) (filter, error) {
	companyID, text := query.actor.CompanyID, strings.ToLower(search)
	found, err := db.QueryOne[struct{ UserIDs, TokenIDs []ids.UUID }](ctx, s.Pool, "Search", `
		WITH matched_users AS (SELECT id FROM users WHERE strpos(lower(name), $2) > 0 OR lower(email) = $2 OR id::text = $2)
		SELECT ARRAY(SELECT id FROM matched_users WHERE id IN (SELECT principal_id FROM memberships WHERE company_id = $1)) AS user_ids,
			ARRAY(SELECT id FROM tokens WHERE company_id = $1 AND kind = 'gateway' AND (strpos(lower(name), $2) > 0
				OR gateway_id IN (SELECT id FROM gateways WHERE company_id = $1 AND (strpos(lower(name), $2) > 0 OR id::text = $2))
				OR user_id IS NULL AND creator_id IN (SELECT id FROM matched_users))) AS token_ids`, companyID, text)
	if db.IsInvalidText(err) { // no stored name contains it
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	terms := filter{newHashedTerm(companyID, userKey, found.UserIDs...), newHashedTerm(companyID, tokenKey, found.TokenIDs...)}
	id, _ := ids.Parse(text)
	if id != "" {
		terms = append(terms, newHashedTerm(companyID, agentKey, id), newHashedTerm(companyID, appKey, id), newHashedTerm(companyID, tokenKey, id))
	}

	// The remaining fields have no index key. They are matched only in the kinds of events that can have them, which are rare.
	selectKinds := func(isNeeded bool, predicate func(eventKind) bool) []int64 {
		return kinds.filter(func(k eventKind) bool { return isNeeded && predicate(k) }).toTerm().keys
	}
	actorKinds := selectKinds(len(found.UserIDs) > 0, func(k eventKind) bool {
		return k.Outcome == string(audit.Unknown) || k.Action == gatewayPrefix+"approval_declined" || k.Action == gatewayPrefix+"call_cancelled"
	})
	changeKinds := selectKinds(true, func(k eventKind) bool { return isConfigChange(k) && k.Action != audit.PolicyTested })
	requestKinds := selectKinds(id != "", func(k eventKind) bool { return k.Outcome == string(audit.ApprovalRequested) })
	encodedText := string(jsonapi.MustMarshal(text))
	const inRange = `company_id = $1 AND seq >= $2 AND seq < $3`
	seqs, err := db.QueryValues[int64](ctx, s.Pool, `
		SELECT seq FROM audit_events WHERE `+inRange+` AND kind_key = ANY ($4) AND actor_id = ANY ($5)
		UNION SELECT seq FROM audit_events WHERE `+inRange+` AND kind_key = ANY ($6) AND details::text ~* $7
		UNION SELECT seq FROM audit_events WHERE `+disableIndexScan(inRange)+` AND entity_id = ANY (ARRAY[$8::text, $9::text] || ARRAY(
			SELECT entity_id::text FROM audit_events WHERE `+inRange+` AND kind_key = ANY ($10) AND strpos(details::text, $9) > 0))
		ORDER BY seq DESC LIMIT $11`,
		companyID, query.since, query.before, actorKinds, found.UserIDs, changeKinds, `"name":"(?:[^"\\]|\\.)*`+regexp.QuoteMeta(encodedText[1:len(encodedText)-1]),
		search, text, requestKinds, maxUnindexedMatches)
	return append(terms, term{seqColumn, seqs}), err
}
