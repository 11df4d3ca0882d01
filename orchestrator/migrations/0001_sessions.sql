-- Written for PostgreSQL; for SQLite, BYTEA becomes BLOB. Times are microseconds since the Unix
-- epoch. No column is nullable: '' and 0 mean none.

-- One row. Sandboxes carry this id, so that another database never takes them for its orphans.
CREATE TABLE deployment (
    singleton BIGINT PRIMARY KEY,
    id TEXT NOT NULL
);

CREATE TABLE tenants (
    name TEXT PRIMARY KEY,
    max_sessions BIGINT NOT NULL DEFAULT 0,
    max_running_sessions BIGINT NOT NULL DEFAULT 0,
    requests_per_second BIGINT NOT NULL DEFAULT 0,
    -- Raised under this row's lock, so that turns' positions commit in order.
    last_turn_position BIGINT NOT NULL DEFAULT 0
);

CREATE TABLE api_keys (
    id TEXT PRIMARY KEY,
    hash TEXT NOT NULL UNIQUE,
    tenant TEXT NOT NULL REFERENCES tenants (name),
    role TEXT NOT NULL,
    note TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    revoked_at BIGINT NOT NULL DEFAULT 0
);

-- Every version of every agent and environment.
CREATE TABLE definitions (
    tenant TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    version BIGINT NOT NULL,
    body BYTEA NOT NULL,
    PRIMARY KEY (tenant, kind, name, version)
);

-- One heartbeat keeps all of a replica's leases.
CREATE TABLE replicas (
    id TEXT PRIMARY KEY,
    expires_at BIGINT NOT NULL
);

CREATE TABLE sessions (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    name TEXT NOT NULL,
    create_request_id TEXT NOT NULL,
    -- The session whose sub-agent this is.
    parent_id TEXT NOT NULL,
    min_reader BIGINT NOT NULL,
    owner TEXT NOT NULL DEFAULT '',
    epoch BIGINT NOT NULL DEFAULT 0,
    inbox_head BIGINT NOT NULL DEFAULT 0,
    inbox_done BIGINT NOT NULL DEFAULT 0,
    -- The rest is derived from the log, and written with it.
    head BIGINT NOT NULL,
    summary BYTEA NOT NULL,
    state BIGINT NOT NULL,
    busy BIGINT NOT NULL DEFAULT 0,
    node TEXT NOT NULL DEFAULT '',
    sandbox_id TEXT NOT NULL DEFAULT '',
    sandbox_running BIGINT NOT NULL DEFAULT 0,
    active_at BIGINT NOT NULL,
    UNIQUE (tenant, name)
);
CREATE INDEX sessions_by_age ON sessions (tenant, parent_id, id);
CREATE INDEX sessions_by_state ON sessions (tenant, parent_id, state, id);
CREATE INDEX sessions_with_work ON sessions (tenant) WHERE (busy = 1 OR inbox_head > inbox_done);
CREATE INDEX sessions_to_park ON sessions (active_at, id) WHERE sandbox_running = 1;
CREATE INDEX sessions_to_expire ON sessions (active_at, id) WHERE state = 1;
CREATE INDEX sessions_by_node ON sessions (node, active_at, id);
CREATE INDEX sessions_by_sandbox ON sessions (sandbox_id);

CREATE TABLE session_labels (
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    tenant TEXT NOT NULL,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (session_id, name)
);
CREATE INDEX session_labels_by_value ON session_labels (tenant, name, value, session_id);

CREATE TABLE events (
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    sequence BIGINT NOT NULL,
    tenant TEXT NOT NULL,
    -- The field number of the event's case in berth.v1.Event.
    kind BIGINT NOT NULL,
    time BIGINT NOT NULL,
    size BIGINT NOT NULL,
    body BYTEA NOT NULL,
    PRIMARY KEY (session_id, sequence)
);

-- A row outlives its command, as the record that makes a repeated request id harmless.
CREATE TABLE inbox (
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    kind TEXT NOT NULL,
    request_id TEXT NOT NULL,
    position BIGINT NOT NULL,
    command BYTEA NOT NULL,
    -- The head of the log when the command was taken.
    taken_at BIGINT NOT NULL DEFAULT 0,
    rejection BIGINT NOT NULL DEFAULT 0,
    message_state BIGINT NOT NULL,
    turn BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (session_id, kind, request_id),
    UNIQUE (session_id, position)
);
CREATE INDEX inbox_pending_messages ON inbox (session_id, position) WHERE message_state = 1;

CREATE TABLE turns (
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    turn BIGINT NOT NULL,
    tenant TEXT NOT NULL,
    position BIGINT NOT NULL,
    end_sequence BIGINT NOT NULL,
    PRIMARY KEY (session_id, turn),
    UNIQUE (tenant, position)
);

CREATE TABLE blobs (
    tenant TEXT NOT NULL,
    hash TEXT NOT NULL,
    data BYTEA NOT NULL,
    PRIMARY KEY (tenant, hash)
);

CREATE TABLE blob_uses (
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    tenant TEXT NOT NULL,
    hash TEXT NOT NULL,
    PRIMARY KEY (session_id, hash),
    FOREIGN KEY (tenant, hash) REFERENCES blobs (tenant, hash)
);
CREATE INDEX blob_uses_by_hash ON blob_uses (tenant, hash);

-- A fork shares its source's snapshots. One goes with the last row that names it.
CREATE TABLE checkpoints (
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    snapshot_id TEXT NOT NULL,
    store_id TEXT NOT NULL,
    sequence BIGINT NOT NULL,
    -- The latest outcome starts from it, so it outlasts newer ones.
    pinned BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (session_id, snapshot_id)
);
CREATE INDEX checkpoints_by_snapshot ON checkpoints (snapshot_id);

-- Sandboxes and snapshots to delete, written in the transaction that lets go of them.
CREATE TABLE removals (
    name TEXT NOT NULL,
    kind TEXT NOT NULL,
    tenant TEXT NOT NULL,
    -- A sandbox's node, or a snapshot's store.
    place TEXT NOT NULL,
    PRIMARY KEY (name, kind)
);
