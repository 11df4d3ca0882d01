-- The keys behind stand-ins and the sealed parts of events. Events are never rewritten, so a change
-- of the vault key seals these rows again instead.
CREATE TABLE masking_keys (
    generation BIGINT PRIMARY KEY,
    -- Which vault key opens `sealed`. Empty, with the key as it is, on a server that has none.
    key_id TEXT NOT NULL,
    sealed BYTEA NOT NULL
);
