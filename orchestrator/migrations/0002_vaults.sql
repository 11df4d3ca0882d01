CREATE TABLE vaults (
    tenant TEXT NOT NULL,
    name TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (tenant, name)
);

CREATE TABLE secrets (
    tenant TEXT NOT NULL,
    vault TEXT NOT NULL,
    name TEXT NOT NULL,
    variable BIGINT NOT NULL,
    repository_host TEXT NOT NULL,
    updated_at BIGINT NOT NULL,
    -- Which key opens `sealed`: a nonce, then the encrypted value and its tag.
    key_id TEXT NOT NULL,
    sealed BYTEA NOT NULL,
    PRIMARY KEY (tenant, vault, name),
    FOREIGN KEY (tenant, vault) REFERENCES vaults (tenant, name) ON DELETE CASCADE
);

-- What a session's sandboxes were given, which is still masked after the vault has changed.
CREATE TABLE given_secrets (
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    tenant TEXT NOT NULL,
    vault TEXT NOT NULL,
    name TEXT NOT NULL,
    variable BIGINT NOT NULL,
    repository_host TEXT NOT NULL,
    updated_at BIGINT NOT NULL,
    key_id TEXT NOT NULL,
    sealed BYTEA NOT NULL,
    PRIMARY KEY (session_id, vault, name, updated_at)
);
CREATE INDEX given_secrets_by_name ON given_secrets (tenant, vault, name);
