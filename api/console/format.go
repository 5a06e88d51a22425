package console

import (
	"encoding/json/jsontext"
	"fmt"
	"html/template"
	"slices"
	"strconv"
	"strings"
	"time"

	"toolgate/internal/execution/approval"
	"toolgate/internal/platform/jsonapi"
)

// templateFuncs are the functions available to templates.
var templateFuncs = template.FuncMap{
	"getAssetURL":        func(name string) string { return "/assets/" + name + "?v=" + getAssetVersion() },
	"list":               func(items ...any) []any { return items },
	"toText":             toText,
	"renderText":         renderText,
	"renderJSON":         renderJSON,
	"indentJSON":         indentJSON,
	"toJSON":             func(value any) string { return string(jsonapi.MustMarshal(value)) },
	"contains":           slices.Contains[[]string],
	"join":               strings.Join,
	"trimSuffix":         strings.TrimSuffix,
	"splitN":             strings.SplitN,
	"addDaysToNow":       func(days int) time.Time { return time.Now().AddDate(0, 0, days) },
	"humanizeIdentifier": humanizeIdentifier,
	"getColorClass":      getColorClass,
	"formatNumber":       formatNumber,
	"formatCount":        formatCount,
	"formatDuration":     formatDuration,
	"formatRelativeTime": formatRelativeTime,
	"formatISOTime":      func(t time.Time) string { return t.UTC().Format(jsonapi.TimeLayout) },
	"isPast":             func(t time.Time) bool { return t.Before(time.Now()) },
	"formatPendingCount": formatPendingCount,
	"getInitial":         func(name any) string { return strings.ToUpper(fmt.Sprintf("%.1s", toText(name))) },
}

// humanizeIdentifier turns an identifier such as tool_gateway.call_failed into "Call failed".
func humanizeIdentifier(identifier any) string {
	name := strings.TrimPrefix(strings.TrimPrefix(toText(identifier), "tool_gateway."), "tool_")
	name = strings.NewReplacer("_", " ", ".", " ", "mcp", "MCP", "oauth", "OAuth").Replace(name)
	if name == "" {
		return ""
	}
	return strings.ToUpper(name[:1]) + name[1:]
}

var statusesByColorClass = map[string][]string{
	"positive": strings.Fields(`create discover active allow allowed executed healthy ok sent succeeded include running ready idle happened`),
	"warn": strings.Fields(`asked_first awaiting_approval pending require_approval write medium quarantined degraded paused
		rate_limit rate_limited waiting deferred draft needs_reauthorization outcome_unknown`),
	"negative": strings.Fields(`delete block blocked deny denied failed error destructive high critical exclude declined rejected missing_secret unhealthy
		command_withdrawn invalid_config no_identity`),
	"info": strings.Fields(`budget result_filter data_flow update reorder approved authorized executing starting`),
}

// getColorClass returns the CSS class for a status, risk level or outcome.
func getColorClass(status any) string {
	for class, statuses := range statusesByColorClass {
		if slices.Contains(statuses, toText(status)) {
			return class
		}
	}
	return "neutral"
}

func formatNumber(count any) string {
	digits := toText(count)
	for index := len(digits) - 3; index > 0 && digits[index-1] != '-'; index -= 3 {
		digits = digits[:index] + "," + digits[index:]
	}
	return digits
}

func formatCount(count any, noun string) string {
	if toText(count) != "1" {
		noun += "s"
	}
	return formatNumber(count) + " " + noun
}

func formatPendingCount(count int) string {
	if count >= approval.CountLimit {
		return strconv.Itoa(approval.CountLimit-1) + "+"
	}
	return strconv.Itoa(count)
}

// formatDuration formats d in a unit that suits its magnitude. formatDuration in assets/console.js uses the same units.
func formatDuration(d time.Duration) string {
	switch {
	case d < time.Second:
		return fmt.Sprintf("%d ms", d.Round(time.Millisecond).Milliseconds())
	case d < 10*time.Second:
		return fmt.Sprintf("%.2g s", d.Seconds())
	case d < time.Minute:
		return fmt.Sprintf("%.0f s", d.Seconds())
	case d < time.Hour:
		return fmt.Sprintf("%.0f min", d.Minutes())
	case d < 48*time.Hour:
		return fmt.Sprintf("%.0f h", d.Hours())
	default:
		return fmt.Sprintf("%.0f days", d.Hours()/24)
	}
}

func formatRelativeTime(t time.Time) string {
	switch age := time.Since(t); {
	case age < -time.Second:
		return "in " + formatDuration(-age.Round(time.Second))
	case age < time.Minute:
		return "just now"
	default:
		return formatDuration(age) + " ago"
	}
}

// indentJSON returns value as indented JSON for a text area, or "" if it is null or an empty object.
func indentJSON(value any) string {
	raw := jsonapi.CoalesceObject(jsonapi.MustMarshal(value))
	if raw.Indent(jsontext.WithIndent("  ")) != nil || string(raw) == "{}" {
		return ""
	}
	return string(raw)
}
