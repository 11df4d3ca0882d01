-- OAuth grants for MCP servers.
CREATE TABLE grants (
    tenant TEXT NOT NULL,
    vault TEXT NOT NULL,
    server_url TEXT NOT NULL,
    -- Separated by spaces.
    scopes TEXT NOT NULL,
    -- The time of the login.
    created_at BIGINT NOT NULL,
    -- A new id for each set of tokens, and the time at which they were issued.
    version TEXT NOT NULL,
    issued_at BIGINT NOT NULL,
    -- `sealed` is a GrantCredentials message, encrypted as a secret is.
    key_id TEXT NOT NULL,
    sealed BYTEA NOT NULL,
    -- 1 once the authorization server has refused the refresh token.
    revoked BIGINT NOT NULL,
    -- Who may refresh the tokens, and until when by the database's clock.
    locked_by TEXT NOT NULL,
    locked_until BIGINT NOT NULL,
    PRIMARY KEY (tenant, vault, server_url),
    FOREIGN KEY (tenant, vault) REFERENCES vaults (tenant, name) ON DELETE CASCADE
);
