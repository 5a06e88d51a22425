package reporting

import (
	"context"

	"toolgate/internal/audit"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// keyLookup describes a filter that matches value in valueColumn, if that is set, or a result of sql in resultColumn.
// sql takes the company ID and value.
type keyLookup struct {
	value                     string
	valueColumn, resultColumn column
	sql                       string
}

// newUserLookup also matches the user's shared gateway tokens, because earlier releases did not record a token's owner in user_key.
func newUserLookup(userID ids.UUID) keyLookup {
	return keyLookup{string(userID), userKey, tokenKey, `SELECT id::text FROM tokens WHERE company_id = $1 AND kind = 'gateway' AND user_id IS NULL AND creator_id = $2`}
}

// appendLookupFilter appends the filter of lookup, unless its value is empty.
func (s *Service) appendLookupFilter(ctx context.Context, companyID ids.UUID, filters []filter, lookup keyLookup) ([]filter, error) {
	if lookup.value == "" {
		return filters, nil
	}
	results, err := db.QueryValues[string](ctx, s.Pool, lookup.sql, companyID, lookup.value)
	added := filter{newHashedTerm(companyID, lookup.resultColumn, results...)}
	if lookup.valueColumn != "" {
		added = append(added, newHashedTerm(companyID, lookup.valueColumn, lookup.value))
	}
	return append(filters, added), err
}

func newHashedTerm[Text ~string](companyID ids.UUID, keyColumn column, values ...Text) term {
	keys := make([]int64, len(values))
	for i, value := range values {
		keys[i] = audit.HashIndexKey(companyID, value)
	}
	return term{keyColumn, keys}
}
