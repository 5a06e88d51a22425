// Package retention deletes completed rows after their retention period, which bounds the ledger's size.
package retention

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"toolgate/internal/platform/db"
)

const (
	day = 24 * time.Hour
	// minPeriod equals the deduplication window of a call without an idempotency key, and Temporal's minimum history retention.
	minPeriod = time.Hour
	maxPeriod = 36500 * day
)

// Period is a retention period. It implements pflag.Value, and is 0 if its flag is not set.
type Period time.Duration

// Set parses a number of days, such as 30d, or a Go duration, such as 36h.
func (p *Period) Set(text string) error {
	period, err := time.ParseDuration(text)
	if count, inDays := strings.CutSuffix(text, "d"); inDays {
		var days uint64
		days, err = strconv.ParseUint(count, 10, 16)
		period = time.Duration(days) * day
	}
	if err != nil || period < minPeriod || period > maxPeriod {
		return errors.New("must be days or hours, such as 30d or 36h, from 1h to 36500d")
	}
	*p = Period(period)
	return nil
}

func (p Period) String() string {
	switch period := time.Duration(p); {
	case period == 0:
		return ""
	case period%day == 0:
		return fmt.Sprintf("%dd", period/day)
	default:
		return period.String()
	}
}

// Type implements pflag.Value.
func (Period) Type() string { return "period" }

// Policy holds the retention periods.
type Policy struct {
	Results Period // calls with their results and idempotency keys, deliveries, finished runs and expired tokens
	Audit   Period
}

// Save stores the nonzero periods, which then apply to every process, and returns the effective policy.
func (p Policy) Save(ctx context.Context, q db.Querier) (Policy, error) {
	var results, audit time.Duration
	err := q.QueryRow(ctx, `
		UPDATE retention SET results = coalesce(nullif($1, interval '0'), results), audit = coalesce(nullif($2, interval '0'), audit)
		RETURNING results, audit`, time.Duration(p.Results), time.Duration(p.Audit)).Scan(&results, &audit)
	return Policy{Results: Period(results), Audit: Period(audit)}, err
}
