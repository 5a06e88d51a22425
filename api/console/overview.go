package console

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"toolgate/internal/configuration/gateway"
	"toolgate/internal/execution/approval"
	"toolgate/internal/execution/notify"
	"toolgate/internal/management/alerts"
	"toolgate/internal/management/reporting"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

type overviewHandler struct {
	reporting *reporting.Service
	alerts    *alerts.Service
	approvals *approval.Service
	notifier  *notify.Service
}

func (h overviewHandler) listEndpoints() []endpoint {
	return []endpoint{newPage("/overview", h.showOverview)}
}

const maxOverviewAlerts = 6

type overviewPage struct {
	reporting.CallStats
	Window                                        string
	Outcomes                                      []string
	OutcomeChart, LatencyChart, ApprovalTimeChart chart
	Alerts                                        []alertView
	OmittedAlertCount, PendingCount               int
}

// showOverview covers all connections, and requires the same permission as one connection's usage.
func (h overviewHandler) showOverview(rc *requestContext) (err error) {
	if err := rc.checkPermission(h.reporting.GetUsage); err != nil {
		return err
	}
	page := overviewPage{Window: cmp.Or(rc.GetQueryParam("window"), "24h"), Outcomes: reporting.CallOutcomes}
	if page.CallStats, err = h.reporting.GetCallStats(rc.Context(), rc.Company.ID, page.Window); err != nil {
		return err
	}
	if page.Alerts, err = listAlerts(rc, h.alerts); err != nil {
		return err
	}
	channelAlerts, err := h.listChannelAlerts(rc)
	if err != nil {
		return err
	}
	page.Alerts = append(channelAlerts, page.Alerts...)
	for _, alert := range h.alerts.ListInstanceAlerts() {
		page.Alerts = slices.Insert(page.Alerts, 0, alertView{Alert: alerts.Alert{Message: alert.Message}, SourceName: "This instance"})
	}
	page.OmittedAlertCount = max(len(page.Alerts)-maxOverviewAlerts, 0)
	page.Alerts = page.Alerts[:len(page.Alerts)-page.OmittedAlertCount]
	if page.PendingCount, err = h.approvals.CountPending(rc.Context(), rc.Actor); err != nil {
		return err
	}
	page.OutcomeChart = buildOutcomeChart(page.CallStats)
	page.LatencyChart = buildDurationChart(page.CallStats, "Upstream latency", func(p reporting.Period) reporting.Histogram { return p.Latency })
	page.ApprovalTimeChart = buildDurationChart(page.CallStats, "Time to approval", func(p reporting.Period) reporting.Histogram { return p.ApprovalWait })
	return rc.renderPage("overview", "Overview", page)
}

// listChannelAlerts returns an alert for each channel with a delivery error, or none if the user may not list channels.
func (h overviewHandler) listChannelAlerts(rc *requestContext) (views []alertView, err error) {
	channels, err := callIfPermitted(rc, h.notifier.ListChannels, jsonapi.None{})
	for _, channel := range channels {
		if problem := channel.DescribeProblem(); problem != "" {
			alert := alertView{SourceName: channel.Name, Link: "/notifications/" + string(channel.ID)}
			alert.Message, alert.Count = problem, max(1, channel.PendingCount+channel.FailedCount)
			views = append(views, alert)
		}
	}
	return views, err
}

// chart is a stacked column chart. Segment heights are percentages of the scale's maximum.
type chart struct {
	Title, MaxLabel, MidLabel string
	Columns                   []chartColumn
	IsEmpty                   bool
}

type chartColumn struct {
	Label, Caption string
	Segments       []chartSegment
}

type chartSegment struct {
	Class     string
	Y, Height float64
}

func (c *chartColumn) addSegment(class string, height float64) {
	top := 100.0
	if len(c.Segments) > 0 {
		top = c.Segments[len(c.Segments)-1].Y
	}
	if height > 0 {
		c.Segments = append(c.Segments, chartSegment{class, top - height, height})
	}
}

// ListTickLabels returns the labels under the first, middle and last columns.
func (c chart) ListTickLabels() []string {
	return []string{c.Columns[0].Label, c.Columns[len(c.Columns)/2].Label, c.Columns[len(c.Columns)-1].Label}
}

func newColumn(s reporting.CallStats, p reporting.Period) chartColumn {
	if s.Hourly {
		return chartColumn{Label: p.Start.Format("15:04")}
	}
	return chartColumn{Label: p.Start.Format("Jan 2")}
}

// roundUpScale rounds value up to an even multiple of its leading power of ten, and to at least 2.
func roundUpScale(value float64) float64 {
	unit := math.Pow(10, math.Floor(math.Log10(max(value, 1))))
	return max(2*unit*math.Ceil(value/unit/2), 2)
}

func buildOutcomeChart(s reporting.CallStats) chart {
	var maxCalls int
	for _, p := range s.Periods {
		maxCalls = max(maxCalls, p.Calls)
	}
	scaleMax := roundUpScale(float64(maxCalls))
	c := chart{Title: "Calls by outcome", MaxLabel: formatNumber(int(scaleMax)), MidLabel: formatNumber(int(scaleMax / 2)), IsEmpty: maxCalls == 0}
	for _, p := range s.Periods {
		column := newColumn(s, p)
		var counts []string
		for _, outcome := range reporting.CallOutcomes {
			if callCount := p.OutcomeCounts[outcome]; callCount > 0 {
				column.addSegment(outcome, 100*float64(callCount)/scaleMax)
				counts = append(counts, formatNumber(callCount)+" "+strings.ToLower(humanizeIdentifier(outcome)))
			}
		}
		column.Caption = cmp.Or(strings.Join(counts, ", "), "no calls")
		c.Columns = append(c.Columns, column)
	}
	return c
}

func buildDurationChart(s reporting.CallStats, title string, getHistogram func(reporting.Period) reporting.Histogram) chart {
	var maxDuration time.Duration
	for _, p := range s.Periods {
		maxDuration = max(maxDuration, getHistogram(p).GetQuantile(0.95))
	}
	unit := time.Millisecond
	for _, larger := range []time.Duration{time.Second, time.Minute, time.Hour} {
		if maxDuration > larger {
			unit = larger
		}
	}
	scaleMax := time.Duration(roundUpScale(float64(maxDuration)/float64(unit))) * unit
	c := chart{Title: title, MaxLabel: formatDuration(scaleMax), MidLabel: formatDuration(scaleMax / 2), IsEmpty: maxDuration == 0}
	for _, p := range s.Periods {
		column, median, p95 := newColumn(s, p), getHistogram(p).GetQuantile(0.5), getHistogram(p).GetQuantile(0.95)
		column.addSegment("median", 100*float64(median)/float64(scaleMax))
		column.addSegment("p95", 100*float64(p95-median)/float64(scaleMax))
		if column.Caption = "none"; p95 > 0 {
			column.Caption = fmt.Sprintf("median %s, 95%% within %s", formatDuration(median), formatDuration(p95))
		}
		c.Columns = append(c.Columns, column)
	}
	return c
}

// alertView is an alert, the name of the object that it is about, and the URL of the page that resolves it.
type alertView struct {
	alerts.Alert
	SourceName, Link string
}

// listAlerts omits pending approvals, because the layout shows their count. It returns no alerts if the Apps feature is disabled.
func listAlerts(rc *requestContext, service *alerts.Service) (views []alertView, err error) {
	report, err := callService(rc, service.GetReport, jsonapi.None{})
	if apierror.IsNotFound(err) {
		return nil, nil
	}
	for _, app := range report.Apps {
		for _, alert := range app.Alerts {
			if alert.Reason != alerts.PendingApprovals {
				views = append(views, alertView{alert, app.Connection.Name, getAlertLink(alert)})
			}
		}
	}
	for _, token := range report.ExpiringTokens {
		alert := alertView{SourceName: token.GatewayName}
		if rc.checkPermission((*gateway.Service).List) == nil {
			alert.Link = "/gateways/" + string(token.GatewayID)
		}
		alert.Message = "The token “" + token.Name + "” expires " + formatRelativeTime(token.ExpiresAt)
		views = append(views, alert)
	}
	return views, err
}

func getAlertLink(alert alerts.Alert) string {
	appURL := "/apps/" + string(alert.ConnectionID)
	switch alert.Reason {
	case alerts.UnknownOutcomes, alerts.InternalErrors:
		return "/invocations/" + alert.SubjectIDs[0]
	case alerts.InvalidConfig, alerts.CallsUnauthorized:
		return appURL + "/settings"
	case alerts.FailingRuntime:
		return "/runtimes"
	case alerts.MissingCredential, alerts.Reauthorization, alerts.RefreshRejected, alerts.NoRefreshToken:
		return appURL + "/identities"
	default:
		return appURL
	}
}
