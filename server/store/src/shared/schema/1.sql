-- Format 1. A migration that has been released never changes: add another file.

-- One row. Its objects are under this id, so that farms can share a bucket.
CREATE TABLE headroom_farm (
  id text NOT NULL,
  -- The first that a server was given.
  bucket text
);
INSERT INTO headroom_farm VALUES (replace(gen_random_uuid()::text, '-', ''));

-- One row. Each term has a random epoch, since a database that loses writes would count to one twice.
-- The index makes a change of epoch wait for writes that hold it FOR KEY SHARE.
CREATE TABLE headroom_scheduler (
  epoch bigint PRIMARY KEY,
  url text NOT NULL,
  certificate bytea NOT NULL,
  secret text NOT NULL,
  expires timestamptz NOT NULL
);
INSERT INTO headroom_scheduler VALUES (1, '', '', '', 'epoch');

CREATE TABLE headroom_records (kind text, key bytea, value bytea NOT NULL, PRIMARY KEY (kind, key));
CREATE TABLE headroom_revisions (kind text PRIMARY KEY, revision bigint NOT NULL);

-- Blobs, results and values, under the embedded store's keys.
CREATE TABLE headroom_entries (
  key bytea PRIMARY KEY,
  scope bytea NOT NULL,
  size bigint NOT NULL,
  cost bigint NOT NULL,
  used timestamptz NOT NULL,
  data bytea,
  -- No name is used twice, so a late deletion cannot hit a later upload.
  object text,
  -- The SHA-256 of a value that is in the bucket.
  hash bytea,
  CHECK ((data IS NULL) <> (object IS NULL))
);
CREATE INDEX ON headroom_entries (used);
CREATE INDEX ON headroom_entries (scope, used);

-- Objects that no entry names: on their way in, or on their way out.
CREATE TABLE headroom_strays (object text PRIMARY KEY, due timestamptz NOT NULL);
CREATE INDEX ON headroom_strays (due);

-- An instance's totals are the sums of its rows. Writers only add rows, so none waits for another.
CREATE TABLE headroom_tallies (scope bytea NOT NULL, bytes bigint NOT NULL, entries bigint NOT NULL, id bigserial PRIMARY KEY);

CREATE FUNCTION headroom_account() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
  IF TG_OP <> 'INSERT' THEN
    INSERT INTO headroom_tallies VALUES (OLD.scope, -OLD.cost, -1);
    IF OLD.object IS NOT NULL THEN
      -- Someone may be reading one that has only been replaced.
      INSERT INTO headroom_strays VALUES (OLD.object, now() + CASE TG_OP WHEN 'UPDATE' THEN interval '10 minutes' ELSE interval '0' END);
    END IF;
  END IF;
  IF TG_OP <> 'DELETE' THEN
    INSERT INTO headroom_tallies VALUES (NEW.scope, NEW.cost, 1);
  END IF;
  RETURN NULL;
END $$;

CREATE TRIGGER account AFTER INSERT OR DELETE OR UPDATE OF cost, object ON headroom_entries
  FOR EACH ROW EXECUTE FUNCTION headroom_account();
