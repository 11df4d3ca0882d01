-- 0 if the key never expires.
ALTER TABLE api_keys ADD COLUMN expires_at BIGINT NOT NULL DEFAULT 0;
-- The key and the request that created it, for a key that was created over the API.
ALTER TABLE api_keys ADD COLUMN creator_id TEXT NOT NULL DEFAULT '';
ALTER TABLE api_keys ADD COLUMN request_id TEXT NOT NULL DEFAULT '';
CREATE INDEX api_keys_by_age ON api_keys (tenant, created_at, id);
CREATE UNIQUE INDEX api_keys_by_request ON api_keys (tenant, request_id) WHERE request_id <> '';

-- A Vault message with only its display name and labels.
ALTER TABLE vaults ADD COLUMN body BYTEA;
ALTER TABLE vaults ADD COLUMN updated_at BIGINT NOT NULL DEFAULT 0;
ALTER TABLE vaults ADD COLUMN archived_at BIGINT NOT NULL DEFAULT 0;
CREATE INDEX vaults_by_age ON vaults (tenant, created_at, name);

-- The id and description of each grant, and of each secret that is bound to hosts.
CREATE TABLE credentials (
    tenant TEXT NOT NULL,
    vault TEXT NOT NULL,
    id TEXT NOT NULL,
    -- One of these names the secret or the grant. Both are null once it is archived.
    secret_name TEXT,
    server_url TEXT,
    -- A Credential message with its display name and labels, and its kind once it is archived.
    body BYTEA,
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    archived_at BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (tenant, vault, id),
    UNIQUE (tenant, vault, secret_name),
    UNIQUE (tenant, vault, server_url),
    FOREIGN KEY (tenant, vault) REFERENCES vaults (tenant, name) ON DELETE CASCADE,
    FOREIGN KEY (tenant, vault, secret_name) REFERENCES secrets (tenant, vault, name) ON DELETE CASCADE,
    FOREIGN KEY (tenant, vault, server_url) REFERENCES grants (tenant, vault, server_url) ON DELETE CASCADE
);

INSERT INTO credentials (tenant, vault, id, secret_name, created_at, updated_at)
SELECT tenant, vault, 'vcrd_s' || ROW_NUMBER() OVER (PARTITION BY tenant ORDER BY vault, name), name, updated_at, updated_at
FROM secrets WHERE hosts <> '';

INSERT INTO credentials (tenant, vault, id, server_url, created_at, updated_at)
SELECT tenant, vault, 'vcrd_g' || ROW_NUMBER() OVER (PARTITION BY tenant ORDER BY vault, server_url), server_url, created_at, created_at
FROM grants;
