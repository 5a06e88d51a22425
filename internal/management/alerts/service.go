// Package alerts detects conditions that need a user's action: failing connections, unreviewed tools, unknown
// outcomes, expiring tokens and low disk space. Alerts are computed on demand from the current state, and are not stored.
package alerts

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/execution/notify"
	"toolgate/internal/management/apps"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/diskspace"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

// Service reports alerts to the API, and enqueues them for notification channels.
type Service struct {
	Pool      *pgxpool.Pool
	Snapshots *snapshot.Cache
	Disk      *diskspace.Monitor
	Notifier  *notify.Service
}

// EnqueueNotifications enqueues each company's new alerts for its subscribed channels. An error in one company does not stop the others.
func (s *Service) EnqueueNotifications(ctx context.Context) error {
	subscriptions, err := s.Notifier.ListAlertSubscriptions(ctx)
	for _, subscription := range subscriptions {
		alerts, companyErr := s.listActiveAlerts(ctx, access.Actor{CompanyID: subscription.CompanyID, ConfigVersion: subscription.ConfigVersion})
		for i := 0; i < len(subscription.ChannelIDs) && companyErr == nil; i++ {
			companyErr = s.Notifier.EnqueueNewAlerts(ctx, subscription.ChannelIDs[i], alerts)
		}
		if companyErr != nil {
			err = errors.Join(err, fmt.Errorf("enqueue alerts of company %s: %w", subscription.CompanyID, companyErr))
		}
	}
	return err
}

func (s *Service) listActiveAlerts(ctx context.Context, actor access.Actor) (alerts []notify.ActiveAlert, _ error) {
	connectionAlerts, err := s.listConnectionAlerts(ctx, actor)
	if err != nil {
		return nil, err
	}
	for _, alert := range connectionAlerts {
		if alert.Reason != PendingApprovals { // each request has its own approval.requested event
			alerts = append(alerts, notify.ActiveAlert{Path: "/apps/" + string(alert.ConnectionID), IsPersonal: alert.OwnerUserID != "", Alert: notify.Alert{
				Reason: string(alert.Reason), Message: redact.RedactText(alert.Message), ConnectionID: alert.ConnectionID, SubjectIDs: alert.SubjectIDs,
			}})
		}
	}
	for _, alert := range s.ListInstanceAlerts() {
		alerts = append(alerts, notify.ActiveAlert{Path: "/overview", Alert: notify.Alert{
			Reason: string(alert.Reason), Message: alert.Message, SubjectIDs: []string{"instance"},
		}})
	}
	slackAlerts, err := s.Notifier.ListSlackAppAlerts(ctx, actor.CompanyID)
	if err != nil {
		return nil, err
	}
	alerts = append(alerts, slackAlerts...)
	tokens, err := s.listExpiringTokens(ctx, actor.CompanyID)
	for _, t := range tokens {
		alerts = append(alerts, notify.ActiveAlert{Path: "/gateways/" + string(t.GatewayID), IsPersonal: t.OwnerUserID != "", Alert: notify.Alert{
			Reason: string(TokenExpiring), GatewayID: t.GatewayID, SubjectIDs: []string{string(t.ID)},
			Message: fmt.Sprintf("The token %q of the gateway %q expires on %s", t.Name, t.GatewayName, t.ExpiresAt.UTC().Format("2 Jan 2006 at 15:04 UTC")),
		}})
	}
	return alerts, err
}

// Report is the alerts that are visible to the caller.
type Report struct {
	GeneratedAt time.Time          `json:"generatedAt"`
	Apps        []ConnectionAlerts `json:"apps"`
	Totals      Totals             `json:"totals"`
	// ExpiringTokens belong to gateways, not to apps. An admin sees all of them, and other members only their own.
	ExpiringTokens []ExpiringToken `json:"expiringTokens"`
	InstanceAlerts []InstanceAlert `json:"instanceAlerts"`
}

type ConnectionAlerts struct {
	Connection     catalog.Connection `json:"connection"`
	Reasons        []Reason           `json:"reasons"`
	Alerts         []Alert            `json:"concerns"`
	HasHealthAlert bool               `json:"healthNeedsAttention"`
	Counts
	NewToolsPendingProfiles []PendingProfile `json:"newToolsPendingProfiles"`
}

// Counts are the numbers of objects that await a review, an approval or a manual resolution.
type Counts struct {
	QuarantinedCatalogEntryCount int `json:"quarantinedCatalogEntryCount"`
	PendingActionRequestCount    int `json:"pendingActionRequestCount"`
	NewToolsPendingReviewCount   int `json:"newToolsPendingReviewCount"`
	UnknownOutcomeCount          int `json:"unknownOutcomeCount"`
}

// Totals are the sums over all connections in a Report.
type Totals struct {
	Connections int `json:"connections"`
	Health      int `json:"health"`
	Counts
}

func (c *Counts) addCount(alert Alert) {
	switch alert.Reason {
	case ChangedTools:
		c.QuarantinedCatalogEntryCount += alert.Count
	case PendingApprovals:
		c.PendingActionRequestCount += alert.Count
	case NewTools:
		c.NewToolsPendingReviewCount += alert.Count
	case UnknownOutcomes:
		c.UnknownOutcomeCount += alert.Count
	}
}

// GetReport returns the alerts that are visible to actor, grouped by connection.
func (s *Service) GetReport(ctx context.Context, actor access.Actor, _ jsonapi.None) (out Report, err error) {
	if err := apps.RequireEnabled(ctx, s.Pool); err != nil {
		return out, err
	}
	alerts, err := s.listConnectionAlerts(ctx, actor)
	if err != nil {
		return out, err
	}
	if out.ExpiringTokens, err = s.listExpiringTokens(ctx, actor.CompanyID); err != nil {
		return out, err
	}
	out.ExpiringTokens = slices.DeleteFunc(out.ExpiringTokens, func(t ExpiringToken) bool { return t.OwnerUserID != actor.UserID && !actor.IsAdmin() })
	out.GeneratedAt, out.InstanceAlerts = time.Now(), s.ListInstanceAlerts()
	var currentConnectionID ids.UUID
	for _, alert := range alerts {
		if !alert.IsVisibleTo(actor) {
			continue
		}
		if alert.ConnectionID != currentConnectionID {
			connection, err := catalog.FindConnection(ctx, s.Pool, actor.CompanyID, alert.ConnectionID)
			if err != nil {
				return out, err
			}
			out.Apps, currentConnectionID = append(out.Apps, ConnectionAlerts{Connection: connection}), connection.ID
		}
		out.Apps[len(out.Apps)-1].addAlert(alert)
		out.Totals.addCount(alert)
		if alert.Reason == Health {
			out.Totals.Health++
		}
	}
	out.Totals.Connections = len(out.Apps)
	return out, nil
}

func (a *ConnectionAlerts) addAlert(alert Alert) {
	if !slices.Contains(a.Reasons, alert.Reason) {
		a.Reasons = append(a.Reasons, alert.Reason)
	}
	a.Alerts = append(a.Alerts, alert)
	a.HasHealthAlert = a.HasHealthAlert || alert.Reason == Health
	a.NewToolsPendingProfiles = append(a.NewToolsPendingProfiles, alert.profiles...)
	a.addCount(alert)
}

// ExpiringToken is a gateway token that expires soon.
type ExpiringToken struct {
	ID          ids.UUID  `json:"id"`
	Name        string    `json:"name"`
	GatewayID   ids.UUID  `json:"gatewayId"`
	GatewayName string    `json:"gatewayName"`
	OwnerUserID ids.UUID  `json:"ownerUserId"` // set for a personal token
	ExpiresAt   time.Time `json:"expiresAt"`
}

// listExpiringTokens returns the unrevoked tokens of active gateways that expire within 7 days and are in the last
// quarter of their lifetime, ordered by expiry.
func (s *Service) listExpiringTokens(ctx context.Context, companyID ids.UUID) ([]ExpiringToken, error) {
	return db.QueryAll[ExpiringToken](ctx, s.Pool, `
		SELECT t.id, t.name, g.id AS gateway_id, g.name AS gateway_name, t.user_id AS owner_user_id, t.expires_at
		FROM gateway_tokens gt JOIN tokens t USING (id) JOIN gateways g ON g.id = gt.gateway_id
		WHERE gt.company_id = $1 AND g.status = 'active' AND t.revoked_at IS NULL
			AND t.expires_at > now() AND t.expires_at - now() < least(interval '7 days', (t.expires_at - t.created_at) / 4)
		ORDER BY t.expires_at LIMIT $2`, companyID, maxSubjects)
}

// InstanceAlert is a condition of the whole instance that affects every company, and that only its operator can fix.
type InstanceAlert struct {
	Reason  Reason `json:"reason"`
	Message string `json:"message"`
}

// The reasons of instance alerts.
const (
	DiskSpaceLow Reason = "disk_space_low"
	DiskFull     Reason = "disk_full"
)

func (s *Service) ListInstanceAlerts() []InstanceAlert {
	switch s.Disk.GetLevel() {
	case diskspace.Low:
		return []InstanceAlert{{DiskSpaceLow, "The database's disk is nearly full. New calls will be rejected unless the operator frees space"}}
	case diskspace.Full:
		return []InstanceAlert{{DiskFull, "The database's disk is full. New calls are rejected until the operator frees space"}}
	default:
		return nil
	}
}
