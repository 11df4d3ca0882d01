-- These are set on version 1 and hold for every version. A server fills in `created_at` for older
-- rows when it starts.
ALTER TABLE definitions ADD COLUMN created_at BIGINT;
ALTER TABLE definitions ADD COLUMN archived_at BIGINT;

-- What all versions of a skill share. `skill_id` is the `name` of `skills`.
CREATE TABLE skill_details (
    tenant TEXT NOT NULL,
    skill_id TEXT NOT NULL,
    -- The name in SKILL.md. Empty if that is the id.
    own_name TEXT NOT NULL,
    display_name TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    -- The highest version ever saved, so that a deleted one's number is not used again.
    last_version BIGINT NOT NULL,
    PRIMARY KEY (tenant, skill_id)
);
INSERT INTO skill_details (tenant, skill_id, own_name, display_name, created_at, last_version)
SELECT tenant, name, '', '', MIN(updated_at), MAX(version) FROM skills GROUP BY tenant, name;
