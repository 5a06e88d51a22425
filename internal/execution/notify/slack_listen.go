package notify

import (
	"context"
	"errors"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/pubsub"
	"toolgate/internal/platform/slack"
)

const (
	// maxListeners is the number of processes that open sockets. Each has at most two for an app, and Slack allows 10.
	maxListeners     = 3
	listenerInterval = 10 * time.Second
	listenerTTL      = 3 * listenerInterval
	// minSyncInterval bounds the queries that a burst of configuration changes causes.
	minSyncInterval     = 500 * time.Millisecond
	maxConcurrentClicks = 64
	clickTimeout        = 30 * time.Second
)

// slackListener holds the Socket Mode connections of one process.
type slackListener struct {
	*Service
	id      ids.UUID             // of its row in slack_listeners; empty while there is no Slack app
	sockets map[string]appSocket // by app-level token, which several channels can share
	tasks   sync.WaitGroup
	clicks  errgroup.Group
}

type appSocket struct {
	channelIDs []ids.UUID
	cancel     context.CancelFunc
}

// ListenToSlack receives the clicks of every enabled Slack app until ctx is canceled. configChanges must receive each configuration change.
func (s *Service) ListenToSlack(ctx context.Context, configChanges *pubsub.Watcher) {
	defer configChanges.Close()
	l := &slackListener{Service: s, sockets: map[string]appSocket{}}
	l.clicks.SetLimit(maxConcurrentClicks)
	defer l.close()
	for ctx.Err() == nil {
		earliestSync := time.After(minSyncInterval)
		if err := l.syncSockets(ctx); err != nil && ctx.Err() == nil && !db.IsUnavailable(err) {
			s.Log.Warn("failed to load Slack apps", "error", err)
		}
		select {
		case <-ctx.Done():
		case <-configChanges.C:
		case <-time.After(listenerInterval):
		}
		select {
		case <-ctx.Done():
		case <-earliestSync:
		}
	}
}

// close waits for the sockets and for acknowledged clicks, and lets another process take over without waiting for listenerTTL.
func (l *slackListener) close() {
	l.tasks.Wait()
	_ = l.clicks.Wait() // no task returns an error
	if l.id != "" {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_, _ = l.Pool.Exec(ctx, `DELETE FROM slack_listeners WHERE id = $1`, l.id) // after an error, the row expires
	}
}

// syncSockets opens and closes sockets to match the stored channels.
func (l *slackListener) syncSockets(ctx context.Context) error {
	channelIDsByToken, err := l.loadAssignedApps(ctx)
	if err != nil {
		return err
	}
	for token, socket := range l.sockets {
		if !slices.Equal(socket.channelIDs, channelIDsByToken[token]) {
			socket.cancel()
			delete(l.sockets, token)
		}
	}
	for token, channelIDs := range channelIDsByToken {
		if _, isOpen := l.sockets[token]; isOpen {
			continue
		}
		socketCtx, cancel := context.WithCancel(ctx)
		l.sockets[token] = appSocket{channelIDs, cancel}
		handler := slack.Handler{OnClick: l.startClick, OnStatus: func(err error) { l.storeSocketStatus(socketCtx, channelIDs, err) }}
		l.tasks.Go(func() { slack.Client{Egress: l.Egress, APIURL: l.SlackAPIURL, Token: token}.Listen(socketCtx, handler) })
	}
	return nil
}

// loadAssignedApps returns the IDs of the enabled channels by app-level token, or nil if maxListeners older processes are listening.
func (l *slackListener) loadAssignedApps(ctx context.Context) (map[string][]ids.UUID, error) {
	channels, err := db.QueryAll[struct{ ID, CompanyID, AppTokenSecretID ids.UUID }](ctx, l.Pool, `
		SELECT n.id, n.company_id, n.app_token_secret_id FROM notification_channels n JOIN companies c ON c.id = n.company_id
		WHERE n.kind = 'slack_app' AND n.enabled AND c.status <> 'archived' ORDER BY n.id`)
	if err != nil || len(channels) == 0 {
		return nil, err
	}
	if l.id == "" {
		l.id = ids.New()
	}
	olderListenerCount, err := db.QueryValue[int](ctx, l.Pool, `
		WITH expired AS (
			DELETE FROM slack_listeners WHERE id IN (SELECT id FROM slack_listeners WHERE expires_at < now() AND id <> $1 FOR UPDATE SKIP LOCKED)
		), renewed AS (
			INSERT INTO slack_listeners (id, expires_at) VALUES ($1, now() + $2) ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at
		) SELECT count(*) FROM slack_listeners WHERE id < $1 AND expires_at >= now()`, l.id, listenerTTL)
	if err != nil || olderListenerCount >= maxListeners {
		return nil, err
	}
	channelIDsByToken := map[string][]ids.UUID{}
	for _, channel := range channels {
		client, err := l.newSlackClient(ctx, channel.CompanyID, channel.AppTokenSecretID, appTokenPrefix)
		if _, isInvalidToken := errors.AsType[*slack.Error](err); isInvalidToken {
			l.storeSocketStatus(ctx, []ids.UUID{channel.ID}, err)
		} else if err != nil {
			return nil, err
		} else {
			channelIDsByToken[client.Token] = append(channelIDsByToken[client.Token], channel.ID)
		}
	}
	return channelIDsByToken, nil
}

func (l *slackListener) storeSocketStatus(ctx context.Context, channelIDs []ids.UUID, socketErr error) {
	var message string
	if socketErr != nil {
		message = socketErr.Error()
	}
	if _, err := l.Pool.Exec(ctx, `UPDATE notification_channels SET socket_error = $2 WHERE id = ANY($1) AND socket_error <> $2`, channelIDs, message); err != nil && ctx.Err() == nil {
		l.Log.Warn("failed to store the status of a Slack socket", "error", err)
	}
}

// startClick handles click even if its socket closes. It blocks only while maxConcurrentClicks are in progress.
func (l *slackListener) startClick(click slack.Click) {
	l.clicks.Go(func() error {
		ctx, cancel := context.WithTimeout(context.Background(), clickTimeout)
		defer cancel()
		defer func() {
			if cause := recover(); cause != nil {
				l.Log.Error("panic while handling a Slack click", "panic", cause, "stack", string(debug.Stack()))
			}
		}()
		l.handleClick(ctx, click)
		return nil
	})
}
