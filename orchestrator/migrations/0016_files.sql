CREATE TABLE files (
    -- Names the content. It is never reused, and sorts by age.
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    -- The id that clients know. Empty during the upload, and after a delete.
    name TEXT NOT NULL DEFAULT '',
    size BIGINT NOT NULL DEFAULT 0,
    -- After this the file is not shown, and it is erased once no session uses it.
    expires_at BIGINT NOT NULL,
    is_erasing BIGINT NOT NULL DEFAULT 0,
    -- A File message.
    body BYTEA NOT NULL
);
CREATE UNIQUE INDEX files_by_name ON files (tenant, name) WHERE name <> '';
CREATE INDEX files_by_age ON files (tenant, id, size);
CREATE INDEX files_by_expiry ON files (expires_at);

CREATE TABLE file_chunks (
    file_id TEXT NOT NULL REFERENCES files (id),
    position BIGINT NOT NULL,
    data BYTEA NOT NULL,
    PRIMARY KEY (file_id, position)
);

CREATE TABLE file_uses (
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    file_id TEXT NOT NULL REFERENCES files (id),
    PRIMARY KEY (session_id, file_id)
);
CREATE INDEX file_uses_by_file ON file_uses (file_id);
