package reporting

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"toolgate/internal/access"
	"toolgate/internal/platform/ids"
)

// minHashedKeyCount is the list length from which a hashed subplan is faster than ANY.
const minHashedKeyCount = 16

// column is an indexed key column of audit_events.
type column string

const (
	kindKey  column = "kind_key"
	agentKey column = "agent_key"
	appKey   column = "app_key"
	toolKey  column = "tool_key"
	tokenKey column = "token_key"
	userKey  column = "user_key"

	seqColumn column = "seq" // for events that another query has found
)

// term matches the events whose column equals one of keys.
type term struct {
	column column
	keys   []int64
}

// filter matches the events that match any of its terms.
type filter []term

func newIDFilter(companyID ids.UUID, keyColumn column, acceptedIDs ...ids.UUID) filter {
	return filter{newHashedTerm(companyID, keyColumn, acceptedIDs...)}
}

// buildRangeCondition returns a condition that filters imply, and that an index scan can evaluate without reading the table.
func buildRangeCondition(args *queryArgs, filters []filter) string {
	conditions := []string{"true"}
	for _, f := range filters {
		if t := f[0]; len(f) == 1 {
			conditions = append(conditions, fmt.Sprintf("%s BETWEEN %s AND %s", t.column, args.add(slices.Min(t.keys)), args.add(slices.Max(t.keys))))
		}
	}
	return strings.Join(conditions, " AND ")
}

func (f filter) buildConditions(args *queryArgs) []string {
	conditions := make([]string, len(f))
	for i, t := range f {
		switch {
		case len(t.keys) == 1:
			conditions[i] = disableIndexScan(fmt.Sprintf("%s = %s", t.column, args.add(t.keys[0])))
		case len(t.keys) < minHashedKeyCount:
			conditions[i] = disableIndexScan(fmt.Sprintf("%s = ANY (%s)", t.column, args.add(t.keys)))
		default:
			conditions[i] = disableIndexScan(fmt.Sprintf("%s IN (SELECT unnest(%s::bigint[]))", t.column, args.add(t.keys)))
		}
	}
	return conditions
}

// disableIndexScan wraps condition so that the planner cannot use it as an index condition.
func disableIndexScan(condition string) string { return "(" + condition + ") IS TRUE" }

// buildVisibilityCondition returns access.Actor.CanSee as an SQL condition on ownerColumn.
func buildVisibilityCondition(args *queryArgs, actor access.Actor, ownerColumn string) string {
	return access.BuildCanSeeSQL(ownerColumn, args.add(actor.UserID), strconv.FormatBool(actor.IsAdmin()))
}

// queryArgs collects the bind parameters of one statement, so that no value is interpolated into its SQL.
type queryArgs []any

// add appends value, and returns its placeholder.
func (a *queryArgs) add(value any) string {
	*a = append(*a, value)
	return "$" + strconv.Itoa(len(*a))
}
