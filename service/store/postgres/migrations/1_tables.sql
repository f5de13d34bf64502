-- Times are milliseconds since the epoch. States are the protocol's numbers: 1 and 2 are active.
-- There are no foreign keys: whoever adds or removes a task's parts holds the lock on its row.

CREATE FUNCTION a2ad.now_ms() RETURNS bigint LANGUAGE sql STABLE
AS 'SELECT (extract(epoch FROM statement_timestamp()) * 1000)::bigint';

-- Indexes hold hashes of names, which may be longer than an index entry. Queries compare both.
CREATE FUNCTION a2ad.scope(agent text, caller text) RETURNS bigint LANGUAGE sql IMMUTABLE
AS 'SELECT hashtextextended(caller, hashtextextended(agent, 0))';

CREATE FUNCTION a2ad.scope(agent text, caller text, context_id text) RETURNS bigint
LANGUAGE sql IMMUTABLE
AS 'SELECT hashtextextended(context_id, a2ad.scope(agent, caller))';

CREATE FUNCTION a2ad.caller_key(caller text) RETURNS bytea LANGUAGE sql STABLE
AS $$SELECT sha256(convert_to(caller, 'UTF8'))$$;

CREATE TABLE a2ad.nodes (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- Its rows in `counts`.
    slot integer NOT NULL,
    -- Skill ids by agent.
    skills jsonb NOT NULL,
    lease_ms bigint NOT NULL,
    renewed_at bigint NOT NULL,
    -- Claims numbered below this were given up, and must do nothing if they still arrive.
    first_claim bigint NOT NULL DEFAULT 0
);

CREATE TABLE a2ad.tasks (
    id text COLLATE "C" PRIMARY KEY,
    agent text COLLATE "C" NOT NULL,
    caller text COLLATE "C" NOT NULL,
    context_id text COLLATE "C" NOT NULL,
    skill text COLLATE "C" NOT NULL,
    state integer NOT NULL,
    status_at bigint NOT NULL,
    seq bigint NOT NULL,
    revision bigint NOT NULL,
    crashes integer NOT NULL,
    worked double precision NOT NULL,
    size bigint NOT NULL,
    folded bigint NOT NULL,
    origin bytea NOT NULL,
    owner bigint,
    -- Set exactly while the task is active and has no owner.
    claimable_at bigint,
    -- The number of the owner's claim that took it, until the owner writes.
    claim bigint
) WITH (fillfactor = 90, autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX tasks_of_caller ON a2ad.tasks (a2ad.scope(agent, caller), state, status_at, id);
CREATE INDEX tasks_of_context
    ON a2ad.tasks (a2ad.scope(agent, caller, context_id), state, status_at, id);
CREATE INDEX tasks_at_rest ON a2ad.tasks (agent, state, status_at) WHERE state > 2;
CREATE INDEX tasks_owned ON a2ad.tasks (owner) WHERE owner IS NOT NULL;
CREATE INDEX tasks_waiting ON a2ad.tasks (agent, claimable_at, id) WHERE claimable_at IS NOT NULL;
CREATE INDEX tasks_crashed ON a2ad.tasks (crashes) WHERE claimable_at IS NOT NULL AND crashes > 0;

-- A count is the sum over slots. Each node adds to its own, so that none waits for another.
CREATE TABLE a2ad.counts (
    caller_key bytea,
    agent text COLLATE "C",
    state integer,
    slot integer,
    tasks bigint NOT NULL,
    PRIMARY KEY (caller_key, agent, state, slot)
) WITH (fillfactor = 50);

CREATE TABLE a2ad.segments (
    task_id text COLLATE "C",
    last_seq bigint,
    first_seq bigint NOT NULL,
    body bytea NOT NULL,
    message bytea,
    PRIMARY KEY (task_id, last_seq)
);

CREATE TABLE a2ad.snapshots (
    task_id text COLLATE "C" PRIMARY KEY,
    body bytea NOT NULL,
    -- Null once the log that it covers has been dropped.
    folded_at bigint
);
CREATE INDEX snapshots_with_log ON a2ad.snapshots (folded_at) WHERE folded_at IS NOT NULL;

-- Compressing a large payload takes longer than writing it.
ALTER TABLE a2ad.segments ALTER body SET STORAGE EXTERNAL, ALTER message SET STORAGE EXTERNAL;
ALTER TABLE a2ad.snapshots ALTER body SET STORAGE EXTERNAL;

-- Free text is UTF-8 in a bytea, here and below, because it may hold NUL.
CREATE TABLE a2ad.records (
    task_id text COLLATE "C",
    key_hash bytea,
    key bytea NOT NULL,
    value bytea NOT NULL,
    PRIMARY KEY (task_id, key_hash)
);

CREATE TABLE a2ad.receipts (
    key bytea PRIMARY KEY,
    task_id text COLLATE "C" NOT NULL,
    expires_at bigint NOT NULL
);
CREATE INDEX receipts_of_task ON a2ad.receipts (task_id);
CREATE INDEX receipts_by_expiry ON a2ad.receipts (expires_at);

CREATE TABLE a2ad.failures (
    task_id text COLLATE "C" PRIMARY KEY,
    cause bytea NOT NULL,
    detail bytea NOT NULL
);

CREATE TABLE a2ad.webhooks (
    task_id text COLLATE "C",
    id text COLLATE "C",
    target text COLLATE "C" NOT NULL,
    config bytea NOT NULL,
    delivered bigint NOT NULL,
    attempts integer NOT NULL,
    error bytea,
    agent text COLLATE "C" NOT NULL,
    -- Null while it is known to have nothing to send.
    due_at bigint,
    owner bigint,
    claim bigint,
    -- Since its owner claimed it.
    replaced boolean NOT NULL DEFAULT false,
    PRIMARY KEY (task_id, id)
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX webhooks_waiting ON a2ad.webhooks (target, due_at)
    WHERE due_at IS NOT NULL AND owner IS NULL AND error IS NULL;
CREATE INDEX webhooks_owned ON a2ad.webhooks (owner) WHERE owner IS NOT NULL;
CREATE INDEX webhooks_given_up ON a2ad.webhooks (task_id, id) WHERE error IS NOT NULL;

-- A plan made for a table of a few rows may scan all of it, and is kept until the table is
-- analysed. Autovacuum would leave a burst of work with such plans for a minute.
CREATE FUNCTION a2ad.analyse_grown_tables() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    grown regclass;
BEGIN
    FOR grown IN
        SELECT oid FROM unnest(ARRAY['tasks', 'counts', 'segments', 'snapshots', 'webhooks']) name,
            LATERAL (SELECT * FROM pg_class WHERE oid = ('a2ad.' || name)::regclass OFFSET 0) t
        WHERE relpages < 100 AND reltuples >= 0
            AND pg_relation_size(oid) > (2 * relpages + 4) * 8192::bigint
    LOOP
        EXECUTE format('ANALYZE (SKIP_LOCKED) %s', grown);
    END LOOP;
END $$;
