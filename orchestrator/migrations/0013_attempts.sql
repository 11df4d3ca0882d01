-- Recent requests from clients that retry with no request id.
CREATE TABLE attempts (
    tenant TEXT NOT NULL,
    request_id TEXT NOT NULL,
    -- A keyed hash of the request.
    fingerprint TEXT NOT NULL,
    -- The last request whose answer the client had received when it sent this one.
    previous_id TEXT NOT NULL,
    started_at BIGINT NOT NULL,
    answered BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (tenant, request_id)
);
CREATE INDEX attempts_by_fingerprint ON attempts (tenant, fingerprint);
CREATE INDEX attempts_by_age ON attempts (started_at);
