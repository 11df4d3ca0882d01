-- The index names a memory by its position alone.
CREATE UNIQUE INDEX memories_by_position ON memories (position);

CREATE VIRTUAL TABLE memory_index USING fts5 (
    entries, content = '', detail = none, columnsize = 0, tokenize = ascii
);

CREATE TRIGGER memory_added AFTER INSERT ON memories BEGIN
    INSERT INTO memory_index (rowid, entries)
    VALUES (new.position, replace(' ' || new.terms, ' ', ' ' || new.scope));
END;

CREATE TRIGGER memory_changed AFTER UPDATE ON memories BEGIN
    INSERT INTO memory_index (memory_index, rowid, entries)
    VALUES ('delete', old.position, replace(' ' || old.terms, ' ', ' ' || old.scope));
    INSERT INTO memory_index (rowid, entries)
    VALUES (new.position, replace(' ' || new.terms, ' ', ' ' || new.scope));
END;

CREATE TRIGGER memory_removed AFTER DELETE ON memories BEGIN
    INSERT INTO memory_index (memory_index, rowid, entries)
    VALUES ('delete', old.position, replace(' ' || old.terms, ' ', ' ' || old.scope));
END;
