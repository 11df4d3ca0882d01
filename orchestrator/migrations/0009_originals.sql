-- For a checkpoint that holds files as they were cloned or uploaded, the event that began it.
-- Changes are found by comparing with these, so they outlast newer checkpoints.
ALTER TABLE checkpoints ADD COLUMN original_since BIGINT NOT NULL DEFAULT 0;

-- The event of the latest upload, until a checkpoint holds it.
ALTER TABLE sessions ADD COLUMN unsaved_upload BIGINT NOT NULL DEFAULT 0;
