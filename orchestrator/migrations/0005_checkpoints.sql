-- What the snapshot added to its store, which counts against its session's bound.
ALTER TABLE checkpoints ADD COLUMN added_bytes BIGINT NOT NULL DEFAULT 0;

-- When the session's failed checkpoint is to be tried again.
ALTER TABLE sessions ADD COLUMN save_retry_at BIGINT NOT NULL DEFAULT 0;
CREATE INDEX sessions_to_save ON sessions (active_at, id) WHERE save_retry_at > 0;
