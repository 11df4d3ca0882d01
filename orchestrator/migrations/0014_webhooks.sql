CREATE TABLE webhooks (
    -- Never reused, unlike the name.
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    name TEXT NOT NULL,
    url TEXT NOT NULL,
    -- Separated by spaces.
    event_types TEXT NOT NULL,
    description TEXT NOT NULL,
    paused BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    -- Both secrets are sealed with the masking key.
    secret BYTEA NOT NULL,
    -- The request that made the current secret.
    secret_request_id TEXT NOT NULL,
    previous_secret BYTEA NOT NULL,
    previous_secret_until BIGINT NOT NULL,
    UNIQUE (tenant, name)
);

-- It has no foreign key, so that adding a delivery locks no row that other sessions need.
CREATE TABLE webhook_deliveries (
    webhook TEXT NOT NULL,
    id TEXT NOT NULL,
    event_type TEXT NOT NULL,
    body TEXT NOT NULL,
    -- A WebhookDeliveryState: 1 is pending, 2 delivered and 3 failed.
    state BIGINT NOT NULL DEFAULT 1,
    attempts BIGINT NOT NULL DEFAULT 0,
    last_error TEXT NOT NULL DEFAULT '',
    created_at BIGINT NOT NULL,
    attempted_at BIGINT NOT NULL DEFAULT 0,
    -- The next attempt. During an attempt, this is when the sender's claim ends.
    due_at BIGINT NOT NULL,
    -- When a pending delivery is given up, and when any other is removed.
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (webhook, id)
);
CREATE INDEX webhook_deliveries_by_state ON webhook_deliveries (webhook, state, id);
CREATE INDEX webhook_deliveries_due ON webhook_deliveries (webhook, state, due_at) WHERE state = 1;
CREATE INDEX webhook_deliveries_by_expiry ON webhook_deliveries (state, expires_at);
