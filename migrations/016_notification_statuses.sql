-- +goose Up

-- A failed notification becomes skipped if it is obsolete when its channel is retried, and dismissed at an admin's request.
ALTER TABLE notifications DROP CONSTRAINT notifications_status_check,
    ADD CONSTRAINT notifications_status_check CHECK (status IN ('pending', 'sent', 'failed', 'skipped', 'dismissed'));
