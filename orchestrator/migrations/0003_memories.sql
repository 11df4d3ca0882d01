CREATE TABLE memories (
    tenant TEXT NOT NULL,
    id TEXT NOT NULL,
    -- A hash of the tenant, the store and the identity.
    scope TEXT NOT NULL,
    -- Higher for a newer memory of the same scope.
    position BIGINT NOT NULL,
    store TEXT NOT NULL,
    identity TEXT NOT NULL,
    session_name TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    -- What it is found by, with spaces between. The full-text index holds each with the scope
    -- before it, so that a search never reads another scope's entries.
    terms TEXT NOT NULL,
    text TEXT NOT NULL,
    PRIMARY KEY (tenant, id),
    UNIQUE (scope, position)
);

-- How many memories have each entry of the index. A scope alone counts all of its memories.
CREATE TABLE memory_counts (
    entry TEXT PRIMARY KEY,
    memories BIGINT NOT NULL
);

-- Keeps a repeated save from bringing a deleted memory back.
CREATE TABLE forgotten_memories (
    tenant TEXT NOT NULL,
    id TEXT NOT NULL,
    scope TEXT NOT NULL,
    forgotten_at BIGINT NOT NULL,
    PRIMARY KEY (tenant, id)
);
CREATE INDEX forgotten_memories_by_age ON forgotten_memories (tenant, forgotten_at);

CREATE TABLE profiles (
    tenant TEXT NOT NULL,
    identity TEXT NOT NULL,
    text TEXT NOT NULL,
    PRIMARY KEY (tenant, identity)
);

-- Memories and profiles together. Every change to them first locks its tenant's row.
CREATE TABLE memory_usage (
    tenant TEXT PRIMARY KEY,
    items BIGINT NOT NULL
);
