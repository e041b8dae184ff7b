-- Format 2. A large blob may be a manifest and chunks, and an object whose name ends in .zst is compressed.

-- A server of format 1 that is still running would take a compressed object for a corrupt one, and drop it. With this
-- name changed, it can no longer look entries up, and answers that it is unavailable.
ALTER TABLE headroom_entries RENAME COLUMN hash TO value_hash;
