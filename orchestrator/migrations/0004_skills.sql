-- Every version of every skill. Packs are in `definitions`.
CREATE TABLE skills (
    tenant TEXT NOT NULL,
    name TEXT NOT NULL,
    version BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    -- The hash and length of `tar`.
    digest TEXT NOT NULL,
    size BIGINT NOT NULL,
    description TEXT NOT NULL,
    instructions TEXT NOT NULL,
    -- One path a line.
    files TEXT NOT NULL,
    tar BYTEA NOT NULL,
    PRIMARY KEY (tenant, name, version)
);

CREATE TABLE skill_candidates (
    tenant TEXT NOT NULL,
    id TEXT NOT NULL,
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    state BIGINT NOT NULL,
    -- 0 for the highest score.
    place BIGINT NOT NULL,
    body BYTEA NOT NULL,
    PRIMARY KEY (tenant, id)
);
CREATE INDEX skill_candidates_by_place ON skill_candidates (tenant, state, place, id);
CREATE INDEX skill_candidates_by_session ON skill_candidates (session_id);
