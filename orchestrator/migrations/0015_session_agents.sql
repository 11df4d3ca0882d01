-- Empty for a session that an older version created. Its summary has its agent.
ALTER TABLE sessions ADD COLUMN agent_id TEXT NOT NULL DEFAULT '';
CREATE INDEX sessions_by_agent ON sessions (tenant, agent_id, id);
