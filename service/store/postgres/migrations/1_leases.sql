-- Who owns what: nodes join, claim, and are reaped.

CREATE FUNCTION a2ad.new_revision() RETURNS bigint LANGUAGE sql VOLATILE
AS 'SELECT uuid_hash_extended(gen_random_uuid(), 0) & 9223372036854775807';

-- Two nodes that join at once may share a slot, which only makes them wait for each other.
CREATE FUNCTION a2ad.join(skills jsonb, lease_ms bigint, OUT id bigint, OUT slot integer)
LANGUAGE sql AS $$
    INSERT INTO a2ad.nodes (slot, skills, lease_ms, renewed_at)
    SELECT min(free), $1, $2, a2ad.now_ms()
    FROM generate_series(1, (SELECT count(*) + 1 FROM a2ad.nodes)) free
    WHERE free NOT IN (SELECT slot FROM a2ad.nodes)
    RETURNING id, slot
$$;

CREATE FUNCTION a2ad.reap(lease_ms bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- Nobody could renew while the database was down, so leases run from its start.
    DELETE FROM a2ad.nodes WHERE id = ANY (ARRAY(
        SELECT id FROM a2ad.nodes n
        WHERE greatest(renewed_at, extract(epoch FROM pg_postmaster_start_time()) * 1000)
            + n.lease_ms < a2ad.now_ms()
        FOR UPDATE SKIP LOCKED
    ));
    -- A node can still freeze between the packets of one call, with rows locked.
    PERFORM pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = 'a2ad' AND usename = current_user AND datname = current_database()
        AND backend_xid IS NOT NULL AND wait_event_type = 'Client'
        AND query_start < statement_timestamp() - lease_ms * interval '1 ms';
END $$;

-- Releases what is owned by a node that is gone. `delays` is indexed by the number of crashes.
CREATE FUNCTION a2ad.release_orphans(delays bigint[], OUT task_ids text[], OUT webhooks boolean)
LANGUAGE plpgsql AS $$
DECLARE
    -- Named first, because a row that is rechecked after a wait may have gone to a newer node.
    gone bigint[] := ARRAY(
        SELECT owner FROM a2ad.tasks WHERE owner IS NOT NULL
        UNION SELECT owner FROM a2ad.webhooks WHERE owner IS NOT NULL
        EXCEPT SELECT id FROM a2ad.nodes
    );
BEGIN
    WITH released AS (
        UPDATE a2ad.tasks SET
            owner = NULL, claim = NULL, revision = a2ad.new_revision(), crashes = crashes + 1,
            claimable_at = CASE WHEN state <= 2
                THEN a2ad.now_ms() + delays[least(crashes + 1, cardinality(delays))] END
        WHERE id = ANY (ARRAY(
            SELECT id FROM a2ad.tasks WHERE owner = ANY (gone) FOR UPDATE SKIP LOCKED
        ))
        RETURNING id
    )
    SELECT ARRAY(SELECT id FROM released) INTO task_ids;

    WITH orphans AS MATERIALIZED (
        SELECT task_id, id FROM a2ad.webhooks WHERE owner = ANY (gone) FOR UPDATE SKIP LOCKED
    )
    UPDATE a2ad.webhooks w
    SET owner = NULL, replaced = false, due_at = coalesce(w.due_at, a2ad.now_ms())
    FROM orphans o WHERE w.task_id = o.task_id AND w.id = o.id;
    webhooks := FOUND;
END $$;

-- A node numbers its claims. It never heard the answers to those from `unanswered` up to this
-- `attempt`, so what they took is put back. Null if this attempt must not take anything.
CREATE FUNCTION a2ad.begin_claim(session bigint, node bigint, attempt bigint, unanswered bigint)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    own_skills jsonb;
BEGIN
    PERFORM pg_advisory_xact_lock(session # 1);
    SELECT skills INTO own_skills FROM a2ad.nodes WHERE id = node AND first_claim <= attempt;
    IF FOUND AND unanswered < attempt THEN
        UPDATE a2ad.tasks SET owner = NULL, claim = NULL, claimable_at = 0 WHERE id = ANY (ARRAY(
            SELECT id FROM a2ad.tasks WHERE owner = node AND claim >= unanswered
            ORDER BY id FOR UPDATE
        ));
        WITH taken AS MATERIALIZED (
            SELECT task_id, id FROM a2ad.webhooks WHERE owner = node AND claim >= unanswered
            ORDER BY task_id, id FOR UPDATE
        )
        UPDATE a2ad.webhooks w
        SET owner = NULL, replaced = false, due_at = coalesce(w.due_at, a2ad.now_ms())
        FROM taken WHERE w.task_id = taken.task_id AND w.id = taken.id;
        UPDATE a2ad.nodes SET first_claim = attempt WHERE id = node;
    END IF;
    RETURN own_skills;
END $$;

CREATE FUNCTION a2ad.claim_tasks(
    session bigint, node bigint, attempt bigint, unanswered bigint,
    room integer, suspect_crashes integer, suspects integer
) RETURNS SETOF a2ad.tasks LANGUAGE plpgsql AS $$
DECLARE
    own_skills jsonb := a2ad.begin_claim(session, node, attempt, unanswered);
BEGIN
    RETURN QUERY
    WITH agents AS MATERIALIZED (
        SELECT agent COLLATE "C" AS agent, ARRAY(
            SELECT jsonb_array_elements_text(n.skills -> agent) FROM a2ad.nodes n
            EXCEPT SELECT jsonb_array_elements_text(own_skills -> agent)
        ) AS left_to_others
        FROM jsonb_object_keys(own_skills) agent
    ), sound AS MATERIALIZED (
        SELECT t.* FROM agents a, LATERAL (
            SELECT id, claimable_at FROM a2ad.tasks
            WHERE agent = a.agent AND claimable_at <= a2ad.now_ms() AND crashes < suspect_crashes
                AND skill <> ALL (a.left_to_others)
            ORDER BY claimable_at, id LIMIT room FOR UPDATE SKIP LOCKED
        ) t
    ), suspect AS MATERIALIZED (
        SELECT t.id, t.claimable_at FROM a2ad.tasks t
        WHERE t.claimable_at IS NOT NULL AND t.crashes > 0 AND t.crashes >= suspect_crashes
            AND t.claimable_at + 0 <= a2ad.now_ms()
            AND (SELECT t.skill <> ALL (a.left_to_others) FROM agents a WHERE a.agent = t.agent)
        ORDER BY t.claimable_at + 0 LIMIT suspects FOR UPDATE SKIP LOCKED
    ), chosen AS MATERIALIZED (
        SELECT * FROM sound UNION ALL SELECT * FROM suspect ORDER BY claimable_at, id LIMIT room
    ), claimed AS (
        UPDATE a2ad.tasks t
        SET owner = node, claim = attempt, claimable_at = NULL, revision = a2ad.new_revision()
        FROM chosen WHERE t.id = chosen.id
        RETURNING t AS task, chosen.claimable_at, t.id
    )
    SELECT (task).* FROM claimed ORDER BY claimed.claimable_at, claimed.id;
END $$;

-- Steps from target to target, so that one with a long queue does not slow the search for others.
CREATE FUNCTION a2ad.claim_webhooks(
    session bigint, node bigint, attempt bigint, unanswered bigint,
    room integer, per_target integer, busy jsonb
) RETURNS SETOF a2ad.webhooks LANGUAGE plpgsql AS $$
DECLARE
    own_skills jsonb := a2ad.begin_claim(session, node, attempt, unanswered);
BEGIN
    RETURN QUERY
    WITH RECURSIVE targets (target) AS (
        SELECT min(target) FROM a2ad.webhooks
        WHERE due_at IS NOT NULL AND owner IS NULL AND error IS NULL
        UNION ALL
        SELECT (
            SELECT min(w.target) FROM a2ad.webhooks w
            WHERE w.due_at IS NOT NULL AND w.owner IS NULL AND w.error IS NULL
                AND w.target > targets.target
        ) FROM targets WHERE target IS NOT NULL
    ), candidates AS MATERIALIZED (
        SELECT due.* FROM targets, LATERAL (
            SELECT w.task_id, w.id, w.due_at FROM a2ad.webhooks w
            WHERE w.target = targets.target AND w.due_at <= a2ad.now_ms() AND w.owner IS NULL
                AND w.error IS NULL AND own_skills ? w.agent
            ORDER BY w.due_at
            LIMIT greatest(0, least(room, per_target - coalesce((busy ->> targets.target)::int, 0)))
            FOR UPDATE SKIP LOCKED
        ) due
        ORDER BY due.due_at, due.task_id, due.id LIMIT room
    ), claimed AS (
        UPDATE a2ad.webhooks w SET owner = node, claim = attempt
        FROM candidates c WHERE w.task_id = c.task_id AND w.id = c.id
        RETURNING w.*
    )
    SELECT * FROM claimed ORDER BY due_at, task_id, id;
END $$;
