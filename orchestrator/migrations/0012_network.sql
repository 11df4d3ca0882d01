-- The hosts that a secret is bound to, separated by spaces.
ALTER TABLE secrets ADD COLUMN hosts TEXT NOT NULL DEFAULT '';
ALTER TABLE given_secrets ADD COLUMN hosts TEXT NOT NULL DEFAULT '';

-- A sub-agent's rows in these tables are under its topmost parent.
CREATE TABLE network_requests (
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    position BIGINT NOT NULL,
    request_id TEXT NOT NULL,
    -- A NetworkRequest message.
    body BYTEA NOT NULL,
    PRIMARY KEY (session_id, position),
    UNIQUE (session_id, request_id)
);

-- The branches that a session created, and so may push to again.
CREATE TABLE pushed_branches (
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    -- A hash of the repository's address, which may be too long for an index.
    repository TEXT NOT NULL,
    branch TEXT NOT NULL,
    PRIMARY KEY (session_id, repository, branch)
);

-- The other repositories that a clone fetched with its token, and that the session may fetch again.
CREATE TABLE submodules (
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    repository TEXT NOT NULL,
    -- The index of the session's repository that it belongs to.
    parent BIGINT NOT NULL,
    PRIMARY KEY (session_id, repository)
);
