-- The tables of a store, and a function for each thing that is asked of it, so that each takes one statement.
-- startup.py makes the schema and its table `store_format`, runs this there, and gives every function its settings.
--
-- A record's key is its kind, a space and its id (layout.py). A listing's name is the kind, a space and the index.
-- Users' text is bytea, since text refuses NUL and sorts by locale.

CREATE TABLE records (
    key bytea PRIMARY KEY,
    long_id bytea,  -- where the key could not hold all of it
    revision bigint NOT NULL,
    indexes text NOT NULL,
    expires float8,
    body bytea NOT NULL
) WITH (fillfactor = 80);
CREATE INDEX records_expires ON records (expires) WHERE expires IS NOT NULL;
-- Queues turn over all the time, however many lasting listings are beside them.
CREATE TABLE listings (name text COLLATE "C", at float8, key bytea, PRIMARY KEY (name, at, key))
    WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 2000);
CREATE TABLE logs (
    key bytea, seq bigint, item text NOT NULL, at float8 NOT NULL, data bytea NOT NULL, PRIMARY KEY (key, seq)
);
CREATE TABLE entries (key bytea, name text COLLATE "C", value bytea NOT NULL, PRIMARY KEY (key, name));
-- What NOTIFY has said lately, for those who cannot listen.
CREATE TABLE changes (xact xid8 PRIMARY KEY, at float8 NOT NULL, notices text[] NOT NULL);
CREATE TABLE processes (name text COLLATE "C" PRIMARY KEY, expires float8 NOT NULL);
CREATE TABLE counters (key text COLLATE "C" PRIMARY KEY, used bigint NOT NULL, expires float8 NOT NULL)
    WITH (fillfactor = 50);

-- The planner's samples would outlive an erasure.
ALTER TABLE records ALTER key SET STATISTICS 0, ALTER long_id SET STATISTICS 0, ALTER body SET STATISTICS 0;
ALTER TABLE listings ALTER key SET STATISTICS 0;
ALTER TABLE logs ALTER key SET STATISTICS 0, ALTER data SET STATISTICS 0;
ALTER TABLE entries ALTER key SET STATISTICS 0, ALTER value SET STATISTICS 0;
ALTER TABLE changes ALTER notices SET STATISTICS 0;

CREATE FUNCTION clock() RETURNS float8 LANGUAGE sql
    AS $$ SELECT pg_catalog.date_part('epoch', pg_catalog.clock_timestamp()) $$;

-- A replica that is still running when a newer one migrates the store must not write the old format into it.
CREATE FUNCTION _begin_writing(known integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    stored integer;
BEGIN
    SELECT number INTO stored FROM store_format;
    IF stored IS DISTINCT FROM known THEN
        RAISE 'another version has moved the store to format %', stored;
    END IF;
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
END $$;

CREATE FUNCTION _relist(wanted bytea, before json, after json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    kind text := encode(substr(wanted, 1, position(' '::bytea IN wanted)), 'escape');
    old record;
BEGIN
    IF before::text <> '{}' THEN
        FOR old IN SELECT * FROM json_each_text(before) WHERE value IS DISTINCT FROM after ->> key LOOP
            DELETE FROM listings WHERE name = kind || old.key AND at = old.value::float8 AND key = wanted;
        END LOOP;
    END IF;
    INSERT INTO listings SELECT kind || key, value::float8, wanted FROM json_each_text(after)
        WHERE value IS DISTINCT FROM before ->> key;
END $$;

-- All that belongs to a record but its row.
CREATE FUNCTION _clear(wanted bytea, listed json) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM _relist(wanted, listed, '{}');
    DELETE FROM logs WHERE key = wanted;
    DELETE FROM entries WHERE key = wanted;
END $$;

-- A batch of requests, each of which writes its records all or none. No key comes twice, and they come in order,
-- so two batches cannot deadlock. Returns for each request: 1 written, 0 not as expected, or 2 if another
-- transaction holds one of its rows and `waits` is false.
CREATE FUNCTION write(
    known integer, channel text, notices text[], waits boolean, requests integer,
    -- For each record. It expects 0 for none and -1 for any, and a null revision deletes it.
    request_of integer[], keys bytea[], long_ids bytea[], expectations bigint[], revisions bigint[],
    listed text[], expiries float8[], bodies bytea[], trims bigint[], cuts bigint[],
    -- For each item of a log, and for each entry. A null value removes one.
    log_requests integer[], log_keys bytea[], seqs bigint[], items text[], times float8[], data bytea[],
    entry_requests integer[], entry_keys bytea[], names text[], contents bytea[]
) RETURNS integer[] LANGUAGE plpgsql AS $$
DECLARE
    outcomes integer[] := array_fill(1, ARRAY[requests]);
    was_listed text[] := array_fill(NULL::text, ARRAY[cardinality(keys)]);
    inserted boolean[] := array_fill(false, ARRAY[cardinality(keys)]);
    expired boolean[] := inserted;
    moment float8 := clock();
    w record;
    old record;
    before text;
    notice text;
BEGIN
    PERFORM _begin_writing(known);

    -- Lock and compare. A record that is absent is locked by inserting it.
    FOR w IN SELECT * FROM unnest(request_of, keys, long_ids, expectations, revisions, listed, expiries, bodies)
        WITH ORDINALITY AS u (request, key, long_id, expected, revision, indexes, expires, body, n)
    LOOP
        WHILE outcomes[w.request] = 1 LOOP
            IF w.expected <= 0 THEN
                INSERT INTO records VALUES (w.key, w.long_id, coalesce(w.revision, 0), w.indexes, w.expires, w.body)
                    ON CONFLICT DO NOTHING;
                inserted[w.n] := FOUND;
                EXIT WHEN FOUND;
            END IF;
            IF waits THEN
                SELECT revision, indexes, expires INTO old FROM records WHERE key = w.key FOR UPDATE;
            ELSE
                SELECT revision, indexes, expires INTO old FROM records WHERE key = w.key FOR UPDATE SKIP LOCKED;
            END IF;
            IF FOUND THEN
                was_listed[w.n] := old.indexes;
                expired[w.n] := coalesce(old.expires <= moment, false);
                IF w.expected NOT IN (-1, CASE WHEN expired[w.n] THEN 0 ELSE old.revision END) THEN
                    outcomes[w.request] := 0;
                END IF;
                EXIT;
            ELSIF NOT waits AND EXISTS (SELECT FROM records WHERE key = w.key) THEN
                outcomes[w.request] := 2;
            ELSIF w.expected > 0 THEN
                outcomes[w.request] := 0;
            END IF;
        END LOOP;
    END LOOP;

    FOR w IN SELECT * FROM unnest(request_of, keys, revisions, listed, expiries, bodies, trims, cuts)
        WITH ORDINALITY AS u (request, key, revision, indexes, expires, body, trim_to, cut_after, n)
    LOOP
        before := coalesce(was_listed[w.n], '{}');
        IF outcomes[w.request] <> 1 THEN
            IF inserted[w.n] THEN
                DELETE FROM records WHERE key = w.key;
            END IF;
            CONTINUE;
        END IF;
        IF w.revision IS NULL OR expired[w.n] THEN  -- a successor must not inherit a log
            PERFORM _clear(w.key, before::json);
            before := '{}';
        END IF;
        IF w.revision IS NULL THEN
            DELETE FROM records WHERE key = w.key;
            CONTINUE;
        ELSIF NOT inserted[w.n] THEN
            UPDATE records SET revision = w.revision, indexes = w.indexes, expires = w.expires, body = w.body
                WHERE key = w.key;
        END IF;
        IF before <> w.indexes THEN
            PERFORM _relist(w.key, before::json, w.indexes::json);
        END IF;
        IF w.cut_after IS NOT NULL THEN
            DELETE FROM logs WHERE key = w.key AND seq > w.cut_after;
        END IF;
        IF w.trim_to > 0 THEN
            DELETE FROM logs WHERE key = w.key AND seq <= w.trim_to;
        END IF;
    END LOOP;

    IF cardinality(seqs) > 0 THEN
        INSERT INTO logs SELECT u.key, u.seq, u.item, u.at, u.data
            FROM unnest(log_requests, log_keys, seqs, items, times, data) AS u (request, key, seq, item, at, data)
            WHERE outcomes[u.request] = 1;
    END IF;
    IF cardinality(names) > 0 THEN
        INSERT INTO entries SELECT u.key, u.name, u.value
            FROM unnest(entry_requests, entry_keys, names, contents) AS u (request, key, name, value)
            WHERE outcomes[u.request] = 1 AND u.value IS NOT NULL
            ON CONFLICT (key, name) DO UPDATE SET value = excluded.value;
    END IF;
    IF array_position(contents, NULL) IS NOT NULL THEN
        FOR w IN SELECT * FROM unnest(entry_requests, entry_keys, names, contents) AS u (request, key, name, value)
            WHERE outcomes[u.request] = 1 AND u.value IS NULL
        LOOP
            DELETE FROM entries WHERE key = w.key AND name = w.name;
        END LOOP;
    END IF;

    IF cardinality(notices) > 0 AND 1 = ANY (outcomes) THEN
        FOREACH notice IN ARRAY notices LOOP
            PERFORM pg_notify(channel, notice);
        END LOOP;
        IF cardinality(array_remove(revisions, NULL)) > 0 THEN
            INSERT INTO changes VALUES (pg_current_xact_id(), moment, notices);
        ELSE
            BEGIN
                INSERT INTO changes VALUES (pg_current_xact_id(), moment, notices);
            EXCEPTION WHEN disk_full THEN  -- deleting must still work
            END;
        END IF;
    END IF;
    RETURN outcomes;
END $$;

-- Returns the places in `keys` of the records that it wrote. It waits for no row, so it cannot deadlock.
CREATE FUNCTION append(
    known integer, channel text, notices text[],
    keys bytea[], expectations bigint[], revisions bigint[], bodies bytea[], relisted text[],
    -- For each item of a log
    places integer[], seqs bigint[], items text[], times float8[], data bytea[]
) RETURNS integer[] LANGUAGE plpgsql AS $$
DECLARE
    moment float8 := clock();
    made integer[];
    moved text[];  -- only so that `_relist` is called
BEGIN
    PERFORM _begin_writing(known);
    WITH locked AS MATERIALIZED (
        SELECT u.*, free.before FROM unnest(keys, expectations, revisions, bodies, relisted)
            WITH ORDINALITY AS u (key, expected, revision, body, after, place),
            LATERAL (SELECT r.indexes AS before FROM records r WHERE r.key = u.key AND r.revision = u.expected
                AND coalesce(r.expires > moment, true) FOR UPDATE SKIP LOCKED) free
    ), updated AS (
        UPDATE records r SET revision = l.revision, body = l.body, indexes = coalesce(l.after, l.before)
            FROM locked l WHERE r.key = l.key RETURNING l.key, l.place, l.before, l.after
    ), logged AS (
        INSERT INTO logs SELECT updated.key, u.seq, u.item, u.at, u.data
            FROM unnest(places, seqs, items, times, data) AS u (place, seq, item, at, data) JOIN updated USING (place)
    )
    SELECT ARRAY(SELECT place FROM updated), ARRAY(
        SELECT _relist(key, before::json, after::json)::text FROM updated WHERE after <> before
    ) INTO made, moved;
    IF cardinality(notices) > 0 THEN
        PERFORM pg_notify(channel, unnest(notices));
        INSERT INTO changes VALUES (pg_current_xact_id(), moment, notices);
    END IF;
    RETURN made;
END $$;

CREATE FUNCTION read(keys bytea[]) RETURNS SETOF records LANGUAGE plpgsql AS $$
DECLARE
    moment float8 := clock();
BEGIN
    RETURN QUERY SELECT * FROM records WHERE key = ANY (keys) AND coalesce(expires > moment, true);
END $$;

CREATE FUNCTION scan(above bytea, below bytea, most bigint) RETURNS SETOF records LANGUAGE plpgsql AS $$
DECLARE
    moment float8 := clock();
BEGIN
    RETURN QUERY SELECT * FROM records WHERE key > above AND key < below AND coalesce(expires > moment, true)
        ORDER BY key LIMIT most;
END $$;

CREATE FUNCTION scan_keys(above bytea, most bigint) RETURNS TABLE (key bytea, long_id bytea) LANGUAGE plpgsql AS $$
DECLARE
    moment float8 := clock();
BEGIN
    RETURN QUERY SELECT r.key, r.long_id FROM records r WHERE r.key > above AND coalesce(r.expires > moment, true)
        ORDER BY r.key LIMIT most;
END $$;

CREATE FUNCTION outline(wanted bytea, OUT trimmed bigint, OUT names text[]) LANGUAGE plpgsql AS $$
BEGIN
    trimmed := coalesce((SELECT seq FROM logs WHERE key = wanted ORDER BY seq LIMIT 1), 1) - 1;
    names := ARRAY(SELECT name FROM entries WHERE key = wanted ORDER BY name);
END $$;

-- OFFSET keeps the planner from turning the join around.
CREATE FUNCTION find(listing text, below bytea, most bigint) RETURNS SETOF records LANGUAGE plpgsql AS $$
DECLARE
    moment float8 := clock();
BEGIN
    RETURN QUERY SELECT r.* FROM listings l, LATERAL (SELECT * FROM records WHERE key = l.key OFFSET 0) r
        WHERE l.name = listing AND l.at = 0 AND l.key < below AND coalesce(r.expires > moment, true)
        ORDER BY l.key DESC LIMIT most;
END $$;

CREATE FUNCTION due(listing text, since float8, until float8, most bigint, longest integer)
RETURNS TABLE (key bytea, long_id bytea) LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT l.key,
            CASE WHEN length(l.key) > longest THEN (SELECT r.long_id FROM records r WHERE r.key = l.key) END
        FROM listings l WHERE l.name = listing AND l.at BETWEEN since AND until ORDER BY l.at, l.key LIMIT most;
END $$;

CREATE FUNCTION sizes(lowest text, highest text) RETURNS TABLE (listing text, size bigint) LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT name, count(*) FROM listings WHERE name BETWEEN lowest AND highest GROUP BY name;
END $$;

CREATE FUNCTION read_log(wanted bytea, after bigint, most bigint, room bigint) RETURNS SETOF logs
LANGUAGE plpgsql AS $$
DECLARE
    line logs;
BEGIN
    FOR line IN SELECT * FROM logs WHERE key = wanted AND seq > after ORDER BY seq LIMIT most LOOP
        after := after + 1;
        EXIT WHEN line.seq <> after;
        RETURN NEXT line;
        room := room - length(line.data);
        EXIT WHEN room <= 0;
    END LOOP;
END $$;

CREATE FUNCTION read_entries(wanted bytea, lowest text, highest text) RETURNS TABLE (entry text, content bytea)
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT name, value FROM entries WHERE key = wanted AND name BETWEEN lowest AND highest;
END $$;

-- The notices of the transactions that have committed since a snapshot, and the snapshot to ask from next.
-- A sequence would not do, since its numbers are not committed in order.
CREATE FUNCTION changes_since(seen text, OUT snapshot text, OUT heard text[]) LANGUAGE plpgsql STABLE AS $$
DECLARE
    before pg_snapshot := seen::pg_snapshot;
    lowest xid8 := pg_snapshot_xmax(before);
    running xid8[] := ARRAY(SELECT pg_snapshot_xip(before));
BEGIN
    snapshot := pg_current_snapshot()::text;
    heard := ARRAY(
        SELECT unnest(notices) FROM changes WHERE xact >= lowest AND xact < pg_snapshot_xmax(snapshot::pg_snapshot)
        UNION ALL SELECT unnest(notices) FROM changes WHERE xact = ANY (running)
    );
END $$;

-- Returns how many records it took. Replicas that tidy together share the work, and none waits for a writer.
CREATE FUNCTION expire(known integer, most integer, changes_kept float8) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    moment float8 := clock();
    old record;
    taken integer := 0;
BEGIN
    PERFORM _begin_writing(known);
    FOR old IN SELECT key, indexes FROM records WHERE expires <= moment LIMIT most FOR UPDATE SKIP LOCKED LOOP
        PERFORM _clear(old.key, old.indexes::json);
        DELETE FROM records WHERE key = old.key;
        taken := taken + 1;
    END LOOP;
    IF taken < most THEN
        DELETE FROM changes WHERE xact = ANY (ARRAY(
            SELECT xact FROM changes WHERE at < moment - changes_kept FOR UPDATE SKIP LOCKED));
        DELETE FROM processes WHERE name = ANY (ARRAY(
            SELECT name FROM processes WHERE expires <= moment FOR UPDATE SKIP LOCKED));
        DELETE FROM counters WHERE key = ANY (ARRAY(
            SELECT key FROM counters WHERE expires <= moment FOR UPDATE SKIP LOCKED));
    END IF;
    RETURN taken;
END $$;

CREATE FUNCTION beat(process text, lease float8) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);
    INSERT INTO processes VALUES (process, clock() + lease)
        ON CONFLICT (name) DO UPDATE SET expires = excluded.expires;
END $$;

CREATE FUNCTION is_running(process text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM processes WHERE name = process AND expires > clock());
END $$;

-- Adds to rate counters. Each request is {spend, keys, amounts, windows}, and gets a row. `locked` has all the
-- keys in order. A window is fixed, and begins with its first use.
CREATE FUNCTION take(locked text[], requests jsonb) RETURNS TABLE (room boolean, counts bigint[], remaining float8[])
LANGUAGE plpgsql AS $$
DECLARE
    moment float8;
    used_now bigint[] := '{}';
    ends float8[] := '{}';
    request jsonb;
    places integer[];
    place integer;
    old record;
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);  -- a count is not worth a flush to disk
    INSERT INTO counters SELECT unnest(locked), 0, 0 ON CONFLICT (key) DO UPDATE SET used = 0 WHERE false;
    moment := clock();
    FOR n IN 1 .. cardinality(locked) LOOP
        SELECT used, expires INTO old FROM counters WHERE key = locked[n];
        used_now[n] := CASE WHEN old.expires > moment THEN old.used ELSE 0 END;
        ends[n] := greatest(old.expires, moment);
    END LOOP;
    FOR request IN SELECT jsonb_array_elements(requests) LOOP
        room := true;
        places := '{}';
        counts := '{}';
        remaining := '{}';
        FOR n IN 0 .. jsonb_array_length(request -> 'keys') - 1 LOOP
            place := array_position(locked, request -> 'keys' ->> n);
            places := places || place;
            room := room AND used_now[place] < (request -> 'amounts' ->> n)::numeric;
        END LOOP;
        FOR n IN 1 .. cardinality(places) LOOP
            place := places[n];
            IF room AND (request -> 'spend')::boolean THEN
                IF used_now[place] = 0 THEN
                    ends[place] := moment + (request -> 'windows' ->> n - 1)::float8;
                END IF;
                used_now[place] := used_now[place] + 1;
            END IF;
            counts := counts || used_now[place];
            remaining := remaining || ends[place] - moment;
        END LOOP;
        RETURN NEXT;
    END LOOP;
    FOR n IN 1 .. cardinality(locked) LOOP
        UPDATE counters SET used = used_now[n], expires = ends[n]
            WHERE key = locked[n] AND used_now[n] > 0 AND (used, expires) <> (used_now[n], ends[n]);
    END LOOP;
END $$;
