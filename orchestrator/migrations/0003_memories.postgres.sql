CREATE FUNCTION memory_entries(scope TEXT, terms TEXT) RETURNS tsvector
LANGUAGE sql IMMUTABLE
AS $$ SELECT array_to_tsvector(string_to_array(scope || replace(terms, ' ', ' ' || scope), ' ')) $$;

-- With fastupdate, each search would first read a list of all recent writes.
CREATE INDEX memory_index ON memories USING gin (memory_entries(scope, terms)) WITH (fastupdate = off);

-- The settings hold it to the index, whatever the statistics say.
CREATE FUNCTION memories_matching(query TEXT) RETURNS SETOF BIGINT
LANGUAGE plpgsql STABLE ROWS 100
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    parsed tsquery := query;
BEGIN
    RETURN QUERY SELECT position FROM memories WHERE memory_entries(scope, terms) @@ parsed;
END
$$;
