package reporting

import (
	"math"
	"time"

	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
)

// The times that a seq can represent. A bound outside them is clamped.
var minSeqTime, maxSeqTime = time.Unix(0, 0), audit.GetSeqTime(math.MaxInt64)

// TimeRange limits a query by time. Each bound is an RFC 3339 time or a date. From is inclusive.
// To is exclusive if it is a time, and includes the whole day if it is a date.
type TimeRange struct {
	From     string `json:"-" query:"from"`
	To       string `json:"-" query:"to"`
	TimeZone string `json:"-" query:"timeZone" validate:"max=100"` // the IANA time zone of dates; UTC if empty
}

// ResolveDates returns r with RFC 3339 times in place of its dates, which it interprets in location.
func (r TimeRange) ResolveDates(location *time.Location) TimeRange {
	if from, err := time.ParseInLocation(time.DateOnly, r.From, location); err == nil {
		r.From = from.Format(time.RFC3339)
	}
	if to, err := time.ParseInLocation(time.DateOnly, r.To, location); err == nil {
		r.To = to.AddDate(0, 0, 1).Add(-time.Nanosecond).Format(time.RFC3339Nano) // 9999-12-31 has no next day in RFC 3339
	}
	return r
}

// getSeqRange returns the range as since <= seq < before.
func (r TimeRange) getSeqRange() (since, before int64, err error) {
	location, err := time.LoadLocation(r.TimeZone)
	if err != nil || location == time.Local {
		return 0, 0, apierror.InvalidField("timeZone", "must be an IANA time zone, such as Europe/Paris")
	}
	r = r.ResolveDates(location)
	if since, err = parseSeqBound("from", r.From, 0); err != nil {
		return 0, 0, err
	}
	if before, err = parseSeqBound("to", r.To, math.MaxInt64); err == nil && since >= before && r.From != "" && r.To != "" {
		err = apierror.InvalidField("to", "must be later than from")
	}
	return since, before, err
}

// parseSeqBound returns the lowest seq at the time text, rounded to microseconds, or defaultSeq if text is empty.
func parseSeqBound(parameter, text string, defaultSeq int64) (int64, error) {
	switch bound, err := time.Parse(time.RFC3339, text); {
	case text == "":
		return defaultSeq, nil
	case err != nil:
		return 0, apierror.InvalidField(parameter, "must be a date such as 2026-03-01, or an RFC 3339 time")
	case bound.Before(minSeqTime):
		return 1, nil
	case bound.After(maxSeqTime):
		return math.MaxInt64, nil
	default:
		return max(audit.GetMinSeq(bound.Round(time.Microsecond)), 1), nil
	}
}
