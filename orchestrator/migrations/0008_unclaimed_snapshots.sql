-- Checkpoints in a store that no session has, as after restoring an older database.
CREATE TABLE unclaimed_snapshots (
    snapshot_id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    store_id TEXT NOT NULL,
    -- The session that took it, or NULL if this database did not have that either.
    session_id TEXT,
    found_at BIGINT NOT NULL
);
