-- What each session spent. A row outlives its session, since the money was spent all the same.
CREATE TABLE model_usage (
    session_id TEXT NOT NULL,
    -- YYYY-MM-DD, in UTC.
    day TEXT NOT NULL,
    model TEXT NOT NULL,
    tenant TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    -- The session whose labels apply: this one, or a sub-agent's topmost parent.
    root_id TEXT NOT NULL,
    calls BIGINT NOT NULL,
    input_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    cache_read_tokens BIGINT NOT NULL,
    cache_write_tokens BIGINT NOT NULL,
    reasoning_tokens BIGINT NOT NULL,
    unpriced_tokens BIGINT NOT NULL,
    cost DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (session_id, day, model)
);
CREATE INDEX model_usage_by_day ON model_usage (tenant, day);

-- Sessions whose events up to `head` are older than model_usage, until they have been counted.
CREATE TABLE uncounted_sessions (
    session_id TEXT PRIMARY KEY REFERENCES sessions (id) ON DELETE CASCADE,
    tenant TEXT NOT NULL,
    head BIGINT NOT NULL
);
INSERT INTO uncounted_sessions SELECT id, tenant, head FROM sessions WHERE tenant <> '';
