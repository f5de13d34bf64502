-- Every change is one function call, so a node that freezes or blocks holds no lock meanwhile.
--
-- Locks are taken in this order, and by key within each: tasks, receipts, webhooks, counts.
-- Whatever breaks the order skips locked rows and never waits. Array arguments come sorted.

CREATE TYPE a2ad.task_write AS (
    id text, agent text, caller text, context_id text, skill text, state integer,
    status_at bigint, seq bigint, revision bigint, crashes integer, worked double precision,
    size bigint, folded bigint, origin bytea, expected bigint, owned boolean
);
CREATE TYPE a2ad.record_write AS (task_id text, key bytea, value bytea);
CREATE TYPE a2ad.webhook_write AS (
    task_id text, id text, target text, config bytea, delivered bigint, attempts integer,
    error bytea
);

-- The caller holds the locks on the tasks.
CREATE FUNCTION a2ad.upsert_webhooks(hooks a2ad.webhook_write[], skipped text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO a2ad.webhooks AS w
        (task_id, id, target, config, delivered, attempts, error, agent, due_at)
    SELECT h.*, t.agent, CASE WHEN t.seq > h.delivered THEN a2ad.now_ms() END
    FROM unnest(hooks) h, LATERAL (SELECT * FROM a2ad.tasks WHERE id = h.task_id OFFSET 0) t
    WHERE h.task_id <> ALL (skipped)
    ON CONFLICT (task_id, id) DO UPDATE SET
        target = excluded.target, config = excluded.config, attempts = 0, error = NULL,
        replaced = w.owner IS NOT NULL,
        due_at = (SELECT a2ad.now_ms() FROM a2ad.tasks WHERE id = w.task_id AND seq > w.delivered);
END $$;

-- Says which tasks were refused, and whether there is now something to claim.
CREATE FUNCTION a2ad.commit(
    session bigint, node bigint, own_slot integer, writes a2ad.task_write[],
    new_receipts a2ad.receipts[], new_segments a2ad.segments[], new_snapshots a2ad.snapshots[],
    new_records a2ad.record_write[], new_failures a2ad.failures[], hooks a2ad.webhook_write[],
    OUT conflicts text[], OUT duplicates text[], OUT work_waiting boolean
) LANGUAGE plpgsql AS $$
DECLARE
    now bigint := a2ad.now_ms();
    repeats text[];
    skipped text[];
    old_states integer[];
BEGIN
    -- A retry waits for the attempt that it repeats, which may still be running.
    PERFORM pg_advisory_xact_lock(session);
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;

    SELECT
        coalesce(array_agg(w.id) FILTER (WHERE t.revision = w.revision), '{}'),
        coalesce(array_agg(w.id) FILTER (
            WHERE t.revision IS DISTINCT FROM w.revision AND t.revision IS DISTINCT FROM w.expected
        ), '{}'),
        array_agg(coalesce(t.state, 0))
    INTO repeats, conflicts, old_states
    FROM unnest(writes) w
    LEFT JOIN LATERAL (SELECT revision, state FROM a2ad.tasks WHERE id = w.id FOR UPDATE) t ON true;
    skipped := repeats || conflicts;

    duplicates := '{}';
    IF new_receipts <> '{}' THEN
        WITH issued AS (
            INSERT INTO a2ad.receipts AS old
            SELECT * FROM unnest(new_receipts) r WHERE r.task_id <> ALL (skipped)
            ON CONFLICT (key) DO UPDATE
            SET task_id = excluded.task_id, expires_at = excluded.expires_at
            WHERE old.expires_at <= now
            RETURNING task_id
        )
        SELECT ARRAY(
            SELECT r.task_id FROM unnest(new_receipts) r
            WHERE r.task_id <> ALL (skipped) OR r.task_id = ANY (conflicts) AND (
                SELECT expires_at > now FROM a2ad.receipts WHERE key = r.key
            )
            EXCEPT SELECT task_id FROM issued
        ) INTO duplicates;
        skipped := skipped || duplicates;
    END IF;

    INSERT INTO a2ad.tasks AS t
    SELECT
        id, agent, caller, context_id, skill, state, status_at, seq, revision, crashes, worked,
        size, folded, origin, CASE WHEN owned THEN node END,
        CASE WHEN state <= 2 AND NOT owned THEN now END
    FROM unnest(writes) WHERE expected IS NULL AND id <> ALL (skipped);

    UPDATE a2ad.tasks t SET
        state = w.state, status_at = w.status_at, seq = w.seq, revision = w.revision,
        crashes = w.crashes, worked = w.worked, size = w.size, folded = w.folded,
        origin = w.origin, claim = NULL,
        -- A node that has joined again does not adopt what it ran before: it may have let it go.
        owner = CASE WHEN w.owned THEN coalesce(t.owner, node) END,
        claimable_at = CASE WHEN w.state <= 2 AND NOT w.owned THEN now END
    FROM unnest(writes) w
    WHERE t.id = w.id AND w.expected IS NOT NULL AND w.id <> ALL (skipped);

    INSERT INTO a2ad.segments SELECT * FROM unnest(new_segments) WHERE task_id <> ALL (skipped);

    IF cardinality(new_snapshots) > 0 THEN
        INSERT INTO a2ad.snapshots
        SELECT task_id, body, now FROM unnest(new_snapshots) WHERE task_id <> ALL (skipped)
        ON CONFLICT (task_id) DO UPDATE SET body = excluded.body, folded_at = now;
    END IF;

    IF cardinality(new_records) > 0 THEN
        INSERT INTO a2ad.records
        SELECT task_id, sha256(key), key, value FROM unnest(new_records)
        WHERE task_id <> ALL (skipped)
        ON CONFLICT (task_id, key_hash) DO UPDATE SET value = excluded.value;
    END IF;
    -- A failed task keeps what is needed to run it again.
    DELETE FROM a2ad.records WHERE task_id = ANY (ARRAY(
        SELECT id FROM unnest(writes) WHERE state IN (3, 4, 5, 7) AND id <> ALL (skipped)
    )) AND NOT (key = 'metadata' AND (SELECT state = 4 FROM a2ad.tasks WHERE id = task_id));

    IF cardinality(new_failures) > 0 THEN
        INSERT INTO a2ad.failures SELECT * FROM unnest(new_failures) WHERE task_id <> ALL (skipped)
        ON CONFLICT (task_id) DO UPDATE SET cause = excluded.cause, detail = excluded.detail;
    END IF;

    -- Only webhooks that nobody holds have no `due_at`, so this waits for no delivery.
    UPDATE a2ad.webhooks h SET due_at = now FROM unnest(writes) w
    WHERE h.task_id = w.id AND h.due_at IS NULL AND h.owner IS NULL AND h.delivered < w.seq
        AND w.expected IS NOT NULL AND w.id <> ALL (skipped);
    IF cardinality(hooks) > 0 THEN
        PERFORM a2ad.upsert_webhooks(hooks, skipped);
    END IF;

    INSERT INTO a2ad.counts AS c
    SELECT a2ad.caller_key(w.caller), w.agent, change.state, own_slot, sum(change.tasks)
    FROM unnest(writes) WITH ORDINALITY w,
        LATERAL (VALUES (w.state, 1), (old_states[w.ordinality], -1)) change (state, tasks)
    WHERE change.state <> 0 AND w.id <> ALL (skipped)
    GROUP BY w.caller, w.agent, change.state HAVING sum(change.tasks) <> 0
    ORDER BY 1, w.agent COLLATE "C", 3
    ON CONFLICT (caller_key, agent, state, slot) DO UPDATE SET tasks = c.tasks + excluded.tasks;

    work_waiting := EXISTS (
        SELECT FROM unnest(writes) WHERE state <= 2 AND NOT owned AND id <> ALL (skipped)
    );
END $$;

-- The caller holds the locks on the tasks.
CREATE FUNCTION a2ad.delete_tasks(ids text[]) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    remainders a2ad.counts[];
BEGIN
    DELETE FROM a2ad.receipts WHERE key = ANY (ARRAY(
        SELECT key FROM a2ad.receipts WHERE task_id = ANY (ids) ORDER BY key FOR UPDATE
    ));
    PERFORM FROM a2ad.webhooks WHERE task_id = ANY (ids) ORDER BY task_id, id FOR UPDATE;
    DELETE FROM a2ad.webhooks WHERE task_id = ANY (ids);
    DELETE FROM a2ad.segments WHERE task_id = ANY (ids);
    DELETE FROM a2ad.snapshots WHERE task_id = ANY (ids);
    DELETE FROM a2ad.records WHERE task_id = ANY (ids);
    DELETE FROM a2ad.failures WHERE task_id = ANY (ids);

    -- Their callers' counts are summed into slot 0, so that a caller with no tasks leaves no row.
    -- Only deletions write that slot, one at a time.
    PERFORM pg_advisory_xact_lock(hashtext('a2ad'), hashtext('delete'));
    WITH deleted AS (
        DELETE FROM a2ad.tasks WHERE id = ANY (ids)
        RETURNING a2ad.caller_key(caller) AS caller_key, agent, state
    ), locked AS MATERIALIZED (
        SELECT caller_key, agent, state, slot FROM a2ad.counts
        WHERE caller_key = ANY (ARRAY(SELECT DISTINCT caller_key FROM deleted))
        ORDER BY caller_key, agent, state, slot FOR UPDATE
    ), summed AS (
        DELETE FROM a2ad.counts c USING locked l
        WHERE (c.caller_key, c.agent, c.state, c.slot) = (l.caller_key, l.agent, l.state, l.slot)
        RETURNING c.caller_key, c.agent, c.state, c.tasks
    )
    SELECT ARRAY(
        SELECT ROW(caller_key, agent, state, 0, sum(tasks))::a2ad.counts
        FROM (SELECT * FROM summed UNION ALL SELECT *, -1 FROM deleted) changes
        GROUP BY caller_key, agent, state HAVING sum(tasks) <> 0
    ) INTO remainders;
    INSERT INTO a2ad.counts AS c SELECT * FROM unnest(remainders)
    ON CONFLICT (caller_key, agent, state, slot) DO UPDATE SET tasks = c.tasks + excluded.tasks;
    RETURN cardinality(ids);
END $$;

CREATE FUNCTION a2ad.put_webhook(hook a2ad.webhook_write) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM a2ad.tasks WHERE id = hook.task_id FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM a2ad.upsert_webhooks(ARRAY[hook], '{}');
    RETURN true;
END $$;

-- Locks the tasks first: a commit that adds events either is seen here, or sees the release.
CREATE FUNCTION a2ad.release_webhooks(node bigint, hooks a2ad.webhook_write[], delays bigint[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM unnest(hooks) h, LATERAL (SELECT FROM a2ad.tasks WHERE id = h.task_id FOR SHARE) t;
    PERFORM FROM unnest(hooks) h, LATERAL (
        SELECT FROM a2ad.webhooks WHERE task_id = h.task_id AND id = h.id FOR UPDATE
    ) w;
    UPDATE a2ad.webhooks w SET
        owner = NULL, replaced = false, delivered = h.delivered,
        attempts = CASE WHEN w.replaced THEN 0 ELSE h.attempts END,
        error = CASE WHEN NOT w.replaced THEN h.error END,
        due_at = (
            SELECT a2ad.now_ms() + CASE WHEN w.replaced THEN 0 ELSE delays[h.ordinality] END
            FROM a2ad.tasks WHERE id = w.task_id AND seq > h.delivered
        )
    FROM unnest(hooks) WITH ORDINALITY h
    WHERE w.task_id = h.task_id AND w.id = h.id AND w.owner + 0 = node;
END $$;
