CREATE TABLE memory_stores (
    -- Never reused, unlike `name`, which is the id that clients see. Sorts by creation time.
    id TEXT PRIMARY KEY,
    -- Empty once the store is deleted, until its versions have been purged.
    tenant TEXT NOT NULL,
    name TEXT NOT NULL,
    request_id TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    archived BIGINT NOT NULL DEFAULT 0,
    -- The position of its latest version.
    head BIGINT NOT NULL DEFAULT 0,
    -- A MemoryStore message.
    body BYTEA NOT NULL,
    UNIQUE (tenant, name)
);
CREATE INDEX memory_stores_by_age ON memory_stores (tenant, id);

-- A store's files are its rows with is_current = 1.
CREATE TABLE memory_versions (
    store_id TEXT NOT NULL REFERENCES memory_stores (id),
    position BIGINT NOT NULL,
    id TEXT NOT NULL,
    file_id TEXT NOT NULL,
    file_created_at BIGINT NOT NULL,
    operation BIGINT NOT NULL,
    is_current BIGINT NOT NULL,
    conflicted BIGINT NOT NULL,
    path TEXT NOT NULL,
    sha256 TEXT NOT NULL,
    size BIGINT NOT NULL,
    session_name TEXT NOT NULL,
    api_key_id TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    redacted_at BIGINT NOT NULL DEFAULT 0,
    redacted_by TEXT NOT NULL DEFAULT '',
    content TEXT NOT NULL,
    PRIMARY KEY (store_id, position),
    UNIQUE (store_id, id)
);
CREATE INDEX memory_versions_by_file ON memory_versions (store_id, file_id, position);
CREATE INDEX memory_versions_by_content ON memory_versions (store_id, sha256);
CREATE UNIQUE INDEX memory_files ON memory_versions (store_id, path) WHERE is_current = 1;
