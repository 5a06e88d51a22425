package pubsub

import (
	"context"
	"crypto/rand"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/platform/retry"
)

const (
	notifyChannel = "toolgate_wake"
	// NOTIFY holds a database-wide lock until its commit, so notifications are batched and sent after the publisher's transaction.
	notifyInterval  = 25 * time.Millisecond
	maxPayloadBytes = 7999 // PostgreSQL's limit for NOTIFY
	textSeparator   = "="  // between a key and the text of PublishRemote
	reconnectDelay  = time.Second
)

// RunBridge exchanges published keys with other processes through LISTEN and NOTIFY, until ctx is canceled.
func (h *Hub) RunBridge(ctx context.Context, pool *pgxpool.Pool, log *slog.Logger) {
	senderID := rand.Text()
	var sender sync.WaitGroup
	defer sender.Wait()
	sender.Go(func() { h.sendNotifications(ctx, pool, senderID, log) })
	for {
		err := h.receiveNotifications(ctx, pool, senderID)
		if !retry.Sleep(ctx, reconnectDelay) {
			return
		}
		log.Warn("LISTEN connection failed; reconnecting", "error", err)
	}
}

func (h *Hub) sendNotifications(ctx context.Context, pool *pgxpool.Pool, senderID string, log *slog.Logger) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-h.outboxReady:
		}
		for _, payload := range buildPayloads(senderID, h.drainOutbox()) {
			if _, err := pool.Exec(ctx, `SELECT pg_notify($1, $2)`, notifyChannel, string(payload)); err != nil {
				log.Debug("NOTIFY failed", "error", err)
			}
		}
		retry.Sleep(ctx, notifyInterval)
	}
}

// buildPayloads distributes keys over payloads of at most maxPayloadBytes, each of which starts with senderID.
func buildPayloads(senderID string, keys []string) (payloads [][]byte) {
	for _, key := range keys {
		last := len(payloads) - 1
		if last < 0 || len(payloads[last])+1+len(key) > maxPayloadBytes {
			payloads, last = append(payloads, []byte(senderID)), last+1
		}
		payloads[last] = append(append(payloads[last], ' '), key...)
	}
	return payloads
}

func (h *Hub) receiveNotifications(ctx context.Context, pool *pgxpool.Pool, senderID string) error {
	conn, err := pgx.ConnectConfig(ctx, pool.Config().ConnConfig)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close(context.WithoutCancel(ctx)) }()
	if _, err := conn.Exec(ctx, "LISTEN "+notifyChannel); err != nil {
		return err
	}
	h.notifyAllWatchers() // notifications sent before LISTEN were missed
	for {
		notification, err := conn.WaitForNotification(ctx)
		if err != nil {
			return err
		}
		if sender, keys, _ := strings.Cut(notification.Payload, " "); sender != senderID {
			for key := range strings.FieldsSeq(keys) {
				if key, text, hasText := strings.Cut(key, textSeparator); hasText {
					h.PublishLocal(key, text)
				} else {
					h.PublishLocal(key, nil)
				}
			}
		}
	}
}
