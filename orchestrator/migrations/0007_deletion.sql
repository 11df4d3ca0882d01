-- What the request asked for, so that its id cannot be used for something else. Empty if unknown.
ALTER TABLE inbox ADD COLUMN fingerprint TEXT NOT NULL DEFAULT '';
