package notify

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// AlertSubscription is a company's enabled channels that subscribe to alerts.
type AlertSubscription struct {
	CompanyID     ids.UUID
	ConfigVersion int64
	ChannelIDs    []ids.UUID
}

// ListAlertSubscriptions returns the subscription of each unarchived company that has one.
func (s *Service) ListAlertSubscriptions(ctx context.Context) ([]AlertSubscription, error) {
	return db.QueryAll[AlertSubscription](ctx, s.Pool, `
		SELECT c.id AS company_id, c.config_version, array_agg(n.id) AS channel_ids FROM companies c JOIN notification_channels n ON n.company_id = c.id
		WHERE c.status <> 'archived' AND n.enabled AND 'attention' = ANY(n.topics) GROUP BY c.id`)
}

// ActiveAlert is an alert that currently applies, before deduplication against sent_alerts.
type ActiveAlert struct {
	Alert
	Path       string // of the related console page
	IsPersonal bool   // about a personal identity or token, so a channel receives only a generic message
}

func (a ActiveAlert) getSubjectKey(subjectID string) string { return a.Reason + "/" + subjectID }

// EnqueueNewAlerts enqueues the alerts that have a subject that is not in the channel's sent_alerts. In the same transaction it
// makes sent_alerts equal to the subjects of alerts, so a subject that clears and recurs is sent again.
func (s *Service) EnqueueNewAlerts(ctx context.Context, channelID ids.UUID, alerts []ActiveAlert) error {
	subjects := []string{}
	for _, alert := range alerts {
		for _, id := range alert.SubjectIDs {
			subjects = append(subjects, alert.getSubjectKey(id))
		}
	}
	var queued *QueuedChannels
	err := db.RunInTx(ctx, s.Pool, func(tx pgx.Tx) error {
		newSubjects, err := db.QueryValues[string](ctx, tx, `
			WITH cleared AS (DELETE FROM sent_alerts WHERE channel_id = $1 AND subject <> ALL($2))
			INSERT INTO sent_alerts SELECT $1, unnest($2::text[]) ON CONFLICT DO NOTHING RETURNING subject`, channelID, subjects)
		if err != nil {
			return err
		}
		slices.Sort(newSubjects)
		batch := &pgx.Batch{}
		for _, alert := range alerts {
			alert.SubjectIDs = slices.DeleteFunc(slices.Clone(alert.SubjectIDs), func(id string) bool {
				_, isNew := slices.BinarySearch(newSubjects, alert.getSubjectKey(id))
				return !isNew
			})
			if len(alert.SubjectIDs) > 0 {
				queued = enqueueWhere(batch, alert.toEvent(), `id = $3`, channelID)
			}
		}
		return db.SendBatch(ctx, tx, batch)
	})
	if err == nil {
		queued.Signal(s.Signaler, s.Log)
	}
	return err
}

func (a ActiveAlert) toEvent() Event {
	if a.IsPersonal {
		a.Path, a.Alert = "/overview", Alert{Reason: "personal", Message: "The alert is about a user's personal identity or token, so its details are shown only in Toolgate."}
	}
	return Event{Type: EventAlert, Path: a.Path, Alert: &a.Alert}
}
