-- Deleted rows are vacuumed away once they are 1% of a table, where the default is 20% and 50 rows.
ALTER TABLE events SET (autovacuum_vacuum_threshold = 0, autovacuum_vacuum_scale_factor = 0.01);
ALTER TABLE inbox SET (autovacuum_vacuum_threshold = 0, autovacuum_vacuum_scale_factor = 0.01);
ALTER TABLE blobs SET (autovacuum_vacuum_threshold = 0, autovacuum_vacuum_scale_factor = 0.01);
ALTER TABLE memories SET (autovacuum_vacuum_threshold = 0, autovacuum_vacuum_scale_factor = 0.01);
ALTER TABLE memory_counts SET (autovacuum_vacuum_threshold = 0, autovacuum_vacuum_scale_factor = 0.01);
ALTER TABLE profiles SET (autovacuum_vacuum_threshold = 0, autovacuum_vacuum_scale_factor = 0.01);
ALTER TABLE secrets SET (autovacuum_vacuum_threshold = 0, autovacuum_vacuum_scale_factor = 0.01);
ALTER TABLE given_secrets SET (autovacuum_vacuum_threshold = 0, autovacuum_vacuum_scale_factor = 0.01);
ALTER TABLE skills SET (autovacuum_vacuum_threshold = 0, autovacuum_vacuum_scale_factor = 0.01);
ALTER TABLE skill_candidates SET (autovacuum_vacuum_threshold = 0, autovacuum_vacuum_scale_factor = 0.01);
ALTER TABLE definitions SET (autovacuum_vacuum_threshold = 0, autovacuum_vacuum_scale_factor = 0.01);

-- The planner's statistics keep sample values, which would outlive their rows.
ALTER TABLE sessions ALTER summary SET STATISTICS 0;
ALTER TABLE events ALTER body SET STATISTICS 0;
ALTER TABLE inbox ALTER command SET STATISTICS 0;
ALTER TABLE blobs ALTER data SET STATISTICS 0;
ALTER TABLE memories ALTER text SET STATISTICS 0, ALTER terms SET STATISTICS 0;
ALTER TABLE profiles ALTER text SET STATISTICS 0;
ALTER TABLE secrets ALTER sealed SET STATISTICS 0;
ALTER TABLE given_secrets ALTER sealed SET STATISTICS 0;
ALTER TABLE skills ALTER description SET STATISTICS 0,
    ALTER instructions SET STATISTICS 0,
    ALTER files SET STATISTICS 0,
    ALTER tar SET STATISTICS 0;
ALTER TABLE skill_candidates ALTER body SET STATISTICS 0;
ALTER TABLE definitions ALTER body SET STATISTICS 0;
