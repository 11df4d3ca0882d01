ALTER TABLE network_requests SET (autovacuum_vacuum_threshold = 0, autovacuum_vacuum_scale_factor = 0.01);
ALTER TABLE network_requests ALTER body SET STATISTICS 0;
