package worker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.temporal.io/api/enums/v1"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/temporal"

	"toolgate/internal/platform/retry"
	"toolgate/workflows"
)

type schedule struct {
	id           string
	workflowName string
	queue        string
	interval     time.Duration
	timeout      time.Duration // a run that never completes would block later runs
}

var schedules = []schedule{
	{workflows.ReconcileSchedule, workflows.ReconcileName, workflows.CallQueue, 15 * time.Second, 90 * time.Second},
	{workflows.SealAuditSchedule, workflows.SealAuditName, workflows.BackgroundQueue, time.Minute, 3 * time.Minute},
	{workflows.RetentionSchedule, workflows.RetentionName, workflows.BackgroundQueue, 5 * time.Minute, 5 * time.Minute},
	{workflows.RefreshConnectionsSchedule, workflows.RefreshConnectionsName, workflows.BackgroundQueue, time.Minute, 5 * time.Minute},
	{workflows.AlertsSchedule, workflows.AlertsName, workflows.BackgroundQueue, time.Minute, 5 * time.Minute},
	{workflows.CallStatsSchedule, workflows.CallStatsName, workflows.BackgroundQueue, time.Minute, 10 * time.Minute},
}

func (s schedule) createOrUpdate(ctx context.Context, schedules client.ScheduleClient) error {
	spec := client.ScheduleSpec{Intervals: []client.ScheduleIntervalSpec{{Every: s.interval}}}
	action := &client.ScheduleWorkflowAction{ID: s.id, Workflow: s.workflowName, TaskQueue: s.queue, WorkflowExecutionTimeout: s.timeout}
	// CatchupWindow is one interval, so that a single run replaces all those missed during an outage.
	_, err := schedules.Create(ctx, client.ScheduleOptions{ID: s.id, Spec: spec, Action: action, CatchupWindow: s.interval, TriggerImmediately: true})
	if !errors.Is(err, temporal.ErrScheduleAlreadyRunning) {
		return err
	}
	return schedules.GetHandle(ctx, s.id).Update(ctx, client.ScheduleUpdateOptions{
		DoUpdate: func(current client.ScheduleUpdateInput) (*client.ScheduleUpdate, error) {
			updated := current.Description.Schedule
			updated.Spec, updated.Action = &spec, action
			return &client.ScheduleUpdate{Schedule: &updated}, nil
		},
	})
}

const (
	scheduleCheckInterval  = 30 * time.Second
	scheduleRetryInterval  = 2 * time.Second
	scheduleRequestTimeout = 10 * time.Second
)

var (
	scheduleActiveDesc = prometheus.NewDesc("toolgate_schedule_active",
		"Whether the schedule exists and is not paused.", []string{"schedule"}, nil)
	scheduleLastRunDesc = prometheus.NewDesc("toolgate_schedule_last_run_timestamp_seconds",
		"When the schedule last started a run, in Unix time.", []string{"schedule"}, nil)
)

// ScheduleMonitor creates the schedules, recreates one that is deleted, and reports one that is paused.
// It is also a prometheus.Collector.
type ScheduleMonitor struct {
	Temporal client.Client
	Log      *slog.Logger
	// OnRecreate runs after a deleted schedule is recreated, since the whole namespace may have been replaced.
	OnRecreate func(context.Context)

	statuses sync.Map // schedule ID to scheduleStatus
}

type scheduleStatus struct {
	unhealthyState string // "missing", "paused", or empty
	lastRunAt      time.Time
}

// Run creates or updates every schedule, and then checks them periodically until ctx is cancelled.
func (m *ScheduleMonitor) Run(ctx context.Context) {
	for _, s := range schedules {
		for err := s.createOrUpdate(ctx, m.Temporal.ScheduleClient()); err != nil; err = s.createOrUpdate(ctx, m.Temporal.ScheduleClient()) {
			m.statuses.Store(s.id, scheduleStatus{unhealthyState: "missing"})
			if !retry.Sleep(ctx, scheduleRetryInterval) {
				return
			}
			m.Log.Warn("schedule not created; retrying", "schedule", s.id, "error", err)
		}
		m.statuses.Store(s.id, scheduleStatus{})
	}
	for retry.Sleep(ctx, scheduleCheckInterval) {
		for _, s := range schedules {
			if err := m.checkSchedule(ctx, s); err != nil && ctx.Err() == nil {
				m.Log.Warn("schedule not checked", "schedule", s.id, "error", err)
				break // the other checks would fail for the same reason
			}
		}
	}
}

func (m *ScheduleMonitor) checkSchedule(ctx context.Context, s schedule) error {
	ctx, cancel := context.WithTimeout(ctx, scheduleRequestTimeout)
	defer cancel()
	description, err := m.Temporal.ScheduleClient().GetHandle(ctx, s.id).Describe(ctx)
	if _, isMissing := errors.AsType[*serviceerror.NotFound](err); isMissing {
		return m.recreateSchedule(ctx, s)
	}
	if err != nil {
		return err
	}
	var status scheduleStatus
	if runs := description.Info.RecentActions; len(runs) > 0 {
		status.lastRunAt = runs[len(runs)-1].ActualTime
	}
	if description.Schedule.State.Paused {
		status.unhealthyState = "paused"
	}
	if previous, _ := m.statuses.Swap(s.id, status); status.unhealthyState != "" && previous.(scheduleStatus).unhealthyState != status.unhealthyState {
		m.Log.Warn("schedule is paused; unpause it in Temporal", "schedule", s.id)
	}
	return nil
}

func (m *ScheduleMonitor) recreateSchedule(ctx context.Context, s schedule) error {
	m.statuses.Store(s.id, scheduleStatus{unhealthyState: "missing"})
	if err := s.createOrUpdate(ctx, m.Temporal.ScheduleClient()); err != nil {
		return err
	}
	m.statuses.Store(s.id, scheduleStatus{})
	m.Log.Warn("schedule was missing, and has been recreated", "schedule", s.id)
	m.OnRecreate(ctx)
	return nil
}

// Trigger runs the schedules now, without waiting for their intervals.
func (m *ScheduleMonitor) Trigger(ctx context.Context, scheduleIDs ...string) {
	ctx, cancel := context.WithTimeout(ctx, scheduleRequestTimeout)
	defer cancel()
	for _, id := range scheduleIDs {
		err := m.Temporal.ScheduleClient().GetHandle(ctx, id).Trigger(ctx, client.ScheduleTriggerOptions{Overlap: enums.SCHEDULE_OVERLAP_POLICY_BUFFER_ONE})
		if err != nil {
			m.Log.Debug("schedule not triggered; it runs at its next interval", "schedule", id, "error", err)
		}
	}
}

// Check returns an error that names each schedule that was missing or paused at its last check.
func (m *ScheduleMonitor) Check(context.Context) error {
	var problems []string
	for _, s := range schedules {
		if status, isKnown := m.getStatus(s.id); isKnown && status.unhealthyState != "" {
			problems = append(problems, fmt.Sprintf("the Temporal schedule %s is %s", s.id, status.unhealthyState))
		}
	}
	if len(problems) > 0 {
		return errors.New(strings.Join(problems, "; "))
	}
	return nil
}

func (m *ScheduleMonitor) getStatus(scheduleID string) (status scheduleStatus, isKnown bool) {
	value, _ := m.statuses.Load(scheduleID)
	status, isKnown = value.(scheduleStatus)
	return status, isKnown
}

// Describe implements prometheus.Collector.
func (m *ScheduleMonitor) Describe(descriptions chan<- *prometheus.Desc) {
	descriptions <- scheduleActiveDesc
	descriptions <- scheduleLastRunDesc
}

// Collect implements prometheus.Collector.
func (m *ScheduleMonitor) Collect(metrics chan<- prometheus.Metric) {
	for _, s := range schedules {
		status, isKnown := m.getStatus(s.id)
		if !isKnown {
			continue
		}
		active := 0.0
		if status.unhealthyState == "" {
			active = 1
		}
		metrics <- prometheus.MustNewConstMetric(scheduleActiveDesc, prometheus.GaugeValue, active, s.id)
		if !status.lastRunAt.IsZero() {
			metrics <- prometheus.MustNewConstMetric(scheduleLastRunDesc, prometheus.GaugeValue, float64(status.lastRunAt.Unix()), s.id)
		}
	}
}
