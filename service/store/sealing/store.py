"""The store contract around another store: content is sealed going in, and opened coming out.

Each method is named here, even one that carries no content, so that a new method in the contract
fails the type check until someone has decided which kind it is.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from operator import attrgetter

from ..contract import (
    ANY_SIZE,
    Failure,
    FailureGroup,
    Listener,
    OperationPage,
    OperationRow,
    Outbox,
    PlaceChanges,
    Queue,
    Receipt,
    Segment,
    Signal,
    StoredTask,
    TaskFilter,
    TaskRow,
    Upkeep,
    Webhook,
    Whereabouts,
    Write,
    WriteResult,
)
from . import keyring
from .cipher import OVERHEAD, Cipher
from .contract import SealableStore
from .keys import Keys

# `dataclasses.replace` would cost more than the encryption.
_fields_of_write = attrgetter(*(each.name for each in fields(Write) if each.init))


class SealedStore:
    outbox: Outbox
    upkeep: Upkeep
    cipher: Cipher

    def __init__(self, store: SealableStore, keys: Keys) -> None:
        self._store, self._keys = store, keys
        self.report = store.report
        self.paused = store.paused
        self.other_node_has = store.other_node_has
        self.lease_holds = store.lease_holds
        self.close = store.close
        self.probe = store.probe
        self.find_token = store.find_token
        self.heads = store.heads
        self.owned = store.owned
        self.count = store.count
        self.count_queued = store.count_queued
        self.queues = store.queues
        self.grant = store.grant
        self.drop_stranded = store.drop_stranded
        self.taken = store.taken
        self.line = store.line
        self.held = store.held
        self.revoke = store.revoke

    @property
    def poll_interval(self) -> float:
        return self._store.poll_interval

    async def open(self, *, serving: bool) -> None:
        store = self._store
        await store.open(serving=serving)
        try:
            if serving:
                self.cipher = await keyring.open_to_serve(store, self._keys)
            else:
                self.cipher = keyring.cipher_of(await store.keyring(), self._keys)
        except BaseException:
            await store.close()
            raise
        self.outbox = SealedOutbox(store.outbox, self.cipher)
        self.upkeep = SealedUpkeep(store.upkeep, self.cipher)

    async def join(
        self, skills: Mapping[str, Collection[str]], tags: Collection[str], listener: Listener
    ) -> None:
        await self._store.join(skills, [*tags, self.cipher.key_id], listener)

    async def commit(self, writes: Sequence[Write]) -> list[WriteResult]:
        return await self._store.commit([_seal_write(self.cipher, write) for write in writes])

    async def signal(self, signal: Signal) -> WriteResult:
        cipher = self.cipher
        return await self._store.signal(
            signal._replace(
                key=cipher.seal_id(signal.key, signal.task_id),
                value=cipher.seal(signal.value),
                receipt=signal.receipt and _seal_receipt(cipher, signal.receipt),
            )
        )

    async def load(self, task_ids: Sequence[str], largest: int = ANY_SIZE) -> list[StoredTask]:
        cipher = self.cipher
        return [
            task._replace(
                row=_open_row(cipher, task.row),
                snapshot=task.snapshot and cipher.open(task.snapshot),
                segments=_open_segments(cipher, task.segments),
            )
            for task in await self._store.load(task_ids, largest)
        ]

    async def row(self, task_id: str) -> TaskRow | None:
        row = await self._store.row(task_id)
        return row and _open_row(self.cipher, row)

    async def records(self, task_id: str) -> dict[str, bytes]:
        cipher, records = self.cipher, await self._store.records(task_id)
        return {cipher.open_id(key, task_id): cipher.open(value) for key, value in records.items()}

    async def operations(self, task_id: str, *, owed: bool = False) -> list[OperationRow]:
        rows = await self._store.operations(task_id, owed=owed)
        return [_open_operation(self.cipher, task_id, row) for row in rows]

    async def memory(self, row: TaskRow) -> dict[str, bytes]:
        return _open_memory(self.cipher, row.context_id, await self._store.memory(row))

    async def notes(self, owner: str) -> dict[str, bytes]:
        return _open_memory(self.cipher, "", await self._store.notes(owner))

    async def set_note(self, owner: str, key: str, value: bytes | None) -> None:
        cipher = self.cipher
        await self._store.set_note(owner, cipher.seal_text_key(key), value and cipher.seal(value))

    async def read_log(self, task_id: str, after: int, max_bytes: int) -> list[Segment]:
        return _open_segments(self.cipher, await self._store.read_log(task_id, after, max_bytes))

    async def find_receipt(self, key: bytes) -> str | None:
        return await self._store.find_receipt(self.cipher.seal_key(key))

    async def page(
        self, match: TaskFilter, before: tuple[int, str] | None, limit: int
    ) -> list[TaskRow]:
        return _open_rows(self.cipher, await self._store.page(match, before, limit))

    async def claim(self, unfinished: Mapping[Queue, int], ended: int) -> list[TaskRow]:
        return _open_rows(self.cipher, await self._store.claim(unfinished, ended))

    async def granted(self, task_id: str) -> set[str]:
        return {self.cipher.open_id(key, task_id) for key in await self._store.granted(task_id)}


class SealedOutbox:
    def __init__(self, outbox: Outbox, cipher: Cipher) -> None:
        self._outbox, self._cipher = outbox, cipher
        self.cut_pauses = outbox.cut_pauses
        self.revive = outbox.revive

    async def put(self, webhook: Webhook) -> bool:
        return await self._outbox.put(_seal_webhook(self._cipher, webhook))

    async def of_task(self, task_id: str) -> list[Webhook]:
        return sorted(_open_webhooks(self._cipher, await self._outbox.of_task(task_id)))

    async def delete(self, task_id: str, webhook_id: str) -> None:
        await self._outbox.delete(task_id, self._cipher.seal_id(webhook_id, task_id))

    async def claim(self, limit: int, per_target: int, busy: Mapping[str, int]) -> list[Webhook]:
        busy = {self._cipher.seal_text_key(target): calls for target, calls in busy.items()}
        return _open_webhooks(self._cipher, await self._outbox.claim(limit, per_target, busy))

    async def advance(self, webhooks: Sequence[Webhook]) -> list[bool]:
        return await self._outbox.advance([_seal_webhook(self._cipher, each) for each in webhooks])

    async def release(self, releases: Sequence[tuple[Webhook, int]]) -> None:
        await self._outbox.release(
            [(_seal_webhook(self._cipher, webhook), pause) for webhook, pause in releases]
        )

    async def given_up(self, limit: int) -> list[Webhook]:
        return sorted(_open_webhooks(self._cipher, await self._outbox.given_up(limit)))


class SealedUpkeep:
    def __init__(self, upkeep: Upkeep, cipher: Cipher) -> None:
        self._upkeep, self._cipher = upkeep, cipher
        self.expire_receipts = upkeep.expire_receipts
        self.drop_folded_logs = upkeep.drop_folded_logs
        self.expire_results = upkeep.expire_results
        self.delete_finished = upkeep.delete_finished
        self.expire_webhooks = upkeep.expire_webhooks
        self.parked_since = upkeep.parked_since
        self.purge = upkeep.purge
        self.owed = upkeep.owed
        self.dismiss_operations = upkeep.dismiss_operations
        self.tally = upkeep.tally
        self.waiting = upkeep.waiting
        self.nodes = upkeep.nodes
        self.set_paused = upkeep.set_paused
        self.dismiss_failure = upkeep.dismiss_failure

    async def failed_operations(self, limit: int) -> list[tuple[str, OperationRow]]:
        found = await self._upkeep.failed_operations(limit)
        return [(task_id, _open_operation(self._cipher, task_id, row)) for task_id, row in found]

    async def latest(
        self, groups: Collection[tuple[str, int]], before: tuple[int, str] | None, limit: int
    ) -> list[TaskRow]:
        return _open_rows(self._cipher, await self._upkeep.latest(groups, before, limit))

    async def latest_held(
        self, agent: str | None, caller: str | None, before: tuple[int, str] | None, limit: int
    ) -> list[TaskRow]:
        rows = await self._upkeep.latest_held(agent, caller, before, limit)
        return _open_rows(self._cipher, rows)

    async def whereabouts(self, task_id: str) -> Whereabouts | None:
        if not (found := await self._upkeep.whereabouts(task_id)):
            return None
        keys = [self._cipher.open_id(key, task_id) for key in found.awaited_places]
        return found._replace(awaited_places=keys)

    async def operation_page(
        self, task_id: str, states: Collection[int], offset: int, limit: int, largest: int
    ) -> OperationPage:
        page = await self._upkeep.operation_page(task_id, states, offset, limit, largest + OVERHEAD)
        operations = [
            (_open_operation(self._cipher, task_id, row), max(size - OVERHEAD, 0))
            for row, size in page.operations
        ]
        return page._replace(operations=operations)

    async def failure_groups(self, among_latest: int = 2**62) -> list[FailureGroup]:
        return [
            group._replace(
                cause=self._cipher.open_text_key(group.cause),
                latest_detail=self._cipher.open_text(group.latest_detail),
            )
            for group in await self._upkeep.failure_groups(among_latest)
        ]

    async def failed(self, agent: str, skill: str, cause: str, held: bool) -> list[str]:
        return await self._upkeep.failed(agent, skill, self._cipher.seal_text_key(cause), held)

    async def failure(self, task_id: str) -> Failure | None:
        cipher, found = self._cipher, await self._upkeep.failure(task_id)
        return found and Failure(cipher.open_text_key(found.cause), cipher.open_text(found.detail))


def _seal_write(cipher: Cipher, write: Write) -> Write:
    """Its `size` stays that of the plain write, by which the committer has told if it is large."""
    sealed, row, seal = Write(*_fields_of_write(write)), write.row, cipher.seal
    if row.origin:
        # As a key, so that a store can tell that it has not changed.
        sealed.row = row._replace(origin=cipher.seal_key(row.origin, row.id))
    if write.segment:
        first_seq, body, message = write.segment
        sealed.segment = Segment(first_seq, seal(body), message and seal(message))
    if write.receipt:
        sealed.receipt = _seal_receipt(cipher, write.receipt)
    if write.records:
        sealed.records = {cipher.seal_id(k, row.id): seal(v) for k, v in write.records.items()}
    if write.operations:
        sealed.operations = [_seal_operation(cipher, row.id, each) for each in write.operations]
    if write.snapshot:
        sealed.snapshot = seal(write.snapshot)
    if write.webhook:
        sealed.webhook = _seal_webhook(cipher, write.webhook)
    if write.failure:
        cause, detail = write.failure
        sealed.failure = Failure(cipher.seal_text_key(cause), cipher.seal_text(detail))
    if write.places:
        sealed.places = _seal_places(cipher, row.id, write.places)
    if write.memory:
        sealed.memory = {
            cipher.seal_text_key(key, row.context_id): value and seal(value)
            for key, value in write.memory.items()
        }
    return sealed


def _seal_receipt(cipher: Cipher, receipt: Receipt) -> Receipt:
    return Receipt(cipher.seal_key(receipt.key), receipt.expires_at)


def _seal_places(cipher: Cipher, task_id: str, changes: PlaceChanges) -> PlaceChanges:
    """A step's place has the step's key."""
    seal = partial(cipher.seal_id, scope=task_id)
    return PlaceChanges(
        [place._replace(key=seal(place.key)) for place in changes.seize],
        [place._replace(key=seal(place.key)) for place in changes.join],
        {seal(key): token for key, token in changes.take.items()},
        changes.keep and list(map(seal, changes.keep)),
    )


def _open_row(cipher: Cipher, row: TaskRow) -> TaskRow:
    return row._replace(origin=cipher.open_key(row.origin, row.id)) if row.origin else row


def _open_rows(cipher: Cipher, rows: Iterable[TaskRow]) -> list[TaskRow]:
    return [_open_row(cipher, row) for row in rows]


def _open_memory(cipher: Cipher, context_id: str, memory: dict[str, bytes]) -> dict[str, bytes]:
    return {cipher.open_text_key(key, context_id): cipher.open(v) for key, v in memory.items()}


def _open_segments(cipher: Cipher, segments: Iterable[Segment]) -> list[Segment]:
    return [
        Segment(first_seq, cipher.open(body), message and cipher.open(message))
        for first_seq, body, message in segments
    ]


def _seal_operation(cipher: Cipher, task_id: str, row: OperationRow) -> OperationRow:
    # A name may be content too: a key of `run.memory`, or a digest of a question.
    return row._replace(
        key=cipher.seal_id(row.key, task_id),
        scope=row.scope and cipher.seal_id(row.scope, task_id),
        name=cipher.seal_text(row.name),
        arguments=cipher.seal_text(row.arguments),
        failure=cipher.seal_text(row.failure),
        details=cipher.seal(row.details),
        payload=cipher.seal(row.payload),
    )


def _open_operation(cipher: Cipher, task_id: str, row: OperationRow) -> OperationRow:
    return row._replace(
        key=cipher.open_id(row.key, task_id),
        scope=row.scope and cipher.open_id(row.scope, task_id),
        name=cipher.open_text(row.name),
        arguments=cipher.open_text(row.arguments),
        failure=cipher.open_text(row.failure),
        details=cipher.open(row.details),
        payload=cipher.open(row.payload),
    )


def _seal_webhook(cipher: Cipher, webhook: Webhook) -> Webhook:
    return webhook._replace(
        id=cipher.seal_id(webhook.id, webhook.task_id),
        target=cipher.seal_text_key(webhook.target),
        config=cipher.seal(webhook.config),
        error=webhook.error and cipher.seal_text(webhook.error),
    )


def _open_webhooks(cipher: Cipher, webhooks: Iterable[Webhook]) -> list[Webhook]:
    return [
        each._replace(
            id=cipher.open_id(each.id, each.task_id),
            target=cipher.open_text_key(each.target),
            config=cipher.open(each.config),
            error=each.error and cipher.open_text(each.error),
        )
        for each in webhooks
    ]
