CREATE TABLE schedules (
    tenant TEXT NOT NULL,
    id TEXT NOT NULL,
    create_request_id TEXT NOT NULL,
    state BIGINT NOT NULL,
    agent_id TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    -- The first due time that has no run yet. NULL if there will be none.
    next_due_at BIGINT,
    last_run_at BIGINT,
    -- The Schedule as clients see it.
    body BYTEA NOT NULL,
    -- The template as it is used, encrypted.
    sealed_template BYTEA NOT NULL,
    PRIMARY KEY (tenant, id)
);
CREATE INDEX schedules_by_age ON schedules (tenant, created_at, id);
CREATE INDEX schedules_by_due_time ON schedules (next_due_at) WHERE state = 1;

CREATE TABLE schedule_runs (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    schedule_id TEXT NOT NULL,
    -- The due time or the request that it is for.
    cause TEXT NOT NULL,
    manual BIGINT NOT NULL,
    state BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    -- Set in the transaction that creates the session, so that a run never creates a second one.
    session_name TEXT NOT NULL DEFAULT '',
    -- While it is pending: when a replica may next try it, and when to stop waiting for capacity.
    try_at BIGINT NOT NULL,
    deadline BIGINT NOT NULL,
    body BYTEA NOT NULL,
    -- While it is pending: the schedule's template as it was when the run was recorded.
    sealed_template BYTEA NOT NULL,
    UNIQUE (tenant, schedule_id, cause)
);
CREATE INDEX schedule_runs_by_age ON schedule_runs (tenant, created_at, id);
CREATE INDEX schedule_runs_by_schedule ON schedule_runs (tenant, schedule_id, created_at, id);
CREATE INDEX schedule_runs_pending ON schedule_runs (tenant, schedule_id, try_at) WHERE state = 1;

ALTER TABLE sessions ADD COLUMN schedule_id TEXT NOT NULL DEFAULT '';
CREATE INDEX sessions_by_schedule ON sessions (tenant, schedule_id, id) WHERE schedule_id <> '';
CREATE INDEX sessions_working_for_schedule ON sessions (tenant, schedule_id)
    WHERE schedule_id <> '' AND (state IN (2, 5) OR inbox_head > inbox_done);
