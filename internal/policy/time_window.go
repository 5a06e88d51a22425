package policy

import (
	"cmp"
	"encoding/json/jsontext"
	"time"

	"toolgate/internal/platform/apierror"
)

// timeWindow is a compiled conditions.timeWindow. Days and hours are in UTC.
type timeWindow struct {
	start, end         time.Time // inclusive; zero is unbounded
	weekdayMask        uint8     // bitmask of weekdays; zero matches every day
	startHour, endHour int       // endHour is exclusive; the range wraps past midnight if endHour < startHour
}

func parseTimeWindow(path string, raw jsontext.Value) (*timeWindow, error) {
	const timeFormatHint = "a time such as 2030-01-31T12:00:00Z"
	w := &timeWindow{endHour: 24}
	err := forEachKeyNonEmpty(path, raw, func(path, key string, value jsontext.Value) (err error) {
		switch key {
		case "startAt":
			w.start, err = readValue[time.Time](path, value, timeFormatHint)
		case "endAt":
			w.end, err = readValue[time.Time](path, value, timeFormatHint)
		case "startHourUtc":
			w.startHour, err = readInt(path, value, 0, 23)
		case "endHourUtc":
			w.endHour, err = readInt(path, value, 0, 24)
		case "daysOfWeekUtc":
			w.weekdayMask, err = parseDays(path, value)
		default:
			err = newUnknownKeyError(path)
		}
		return err
	})
	if err == nil && !w.end.IsZero() && w.end.Before(w.start) {
		err = apierror.InvalidField(path+".endAt", "must not be before startAt")
	}
	return w, err
}

func parseDays(path string, raw jsontext.Value) (days uint8, err error) {
	list, err := readList(path, raw, 7)
	for _, item := range list {
		day, dayErr := readInt(path, item, 0, 6)
		if err = cmp.Or(err, dayErr); err == nil {
			days |= 1 << day
		}
	}
	return days, err
}

// contains reports whether now is in the window. A nil window contains every time.
func (w *timeWindow) contains(now time.Time) bool {
	if w == nil {
		return true
	}
	now = now.UTC()
	if now.Before(w.start) || !w.end.IsZero() && now.After(w.end) || w.weekdayMask != 0 && w.weekdayMask&(1<<now.Weekday()) == 0 {
		return false
	}
	if w.startHour > w.endHour {
		return now.Hour() >= w.startHour || now.Hour() < w.endHour
	}
	return now.Hour() >= w.startHour && now.Hour() < w.endHour
}
