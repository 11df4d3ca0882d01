-- By default the index only marks a deleted memory's words. Rebuilding it drops those it has marked.
INSERT INTO memory_index (memory_index, rank) VALUES ('secure-delete', 1);
INSERT INTO memory_index (memory_index) VALUES ('delete-all');
INSERT INTO memory_index (rowid, entries)
SELECT position, replace(' ' || terms, ' ', ' ' || scope) FROM memories ORDER BY position;
