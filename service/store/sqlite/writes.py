"""How a Write, or a Signal, becomes rows."""

from collections.abc import Mapping
from sqlite3 import Connection

from ..contract import IN_LINE, OperationRow, Receipt, Signal, TaskRow, Write, WriteResult
from . import lanes
from .database import json_list
from .outbox import put_webhook

NEW_REVISION = "(random() & 0x7fffffffffffffff)"

_CHANGING = TaskRow._fields.index("state")
# OR IGNORE, because a statement that cannot abort halfway needs no journal of its own.
_INSERT_TASK = f"""
    INSERT OR IGNORE INTO tasks ({", ".join(TaskRow._fields)}, owned, due_at)
    VALUES ({"?, " * len(TaskRow._fields)}?, ?)
"""
_UPDATE_TASK = f"""
    UPDATE OR IGNORE tasks SET {" = ?, ".join(TaskRow._fields[_CHANGING:])} = ?, owned = ?,
        due_at = iif(signals > ?, ?, ?)
    WHERE id = ? AND revision = ?
"""
# For a running task whose log stays as it is. Naming no indexed column spares every index.
_UPDATE_PROGRESS = """
    UPDATE OR IGNORE tasks SET revision = ?, crashes = ?, worked = ?, size = ?, code = ?,
        executing = ?, signals_read = ?
    WHERE id = ? AND revision = ? AND owned AND (held_at, origin) = (?, ?)
"""
_INSERT_RECEIPT = """
    INSERT INTO receipts VALUES (?, ?, ?)
    ON CONFLICT DO UPDATE SET task_id = excluded.task_id, expires_at = excluded.expires_at
    WHERE expires_at <= ? OR NOT EXISTS (SELECT 1 FROM tasks WHERE id = receipts.task_id)
"""
_PUT_OPERATION = f"""
    INSERT INTO operations VALUES (?{", ?" * len(OperationRow._fields)}) ON CONFLICT DO UPDATE
    SET {", ".join(f"{name} = excluded.{name}" for name in OperationRow._fields[1:])}
"""
ERASE_RECORDS = """
    DELETE FROM records WHERE task_id = ? AND NOT EXISTS (
        SELECT 1 FROM json_each(?) prefix WHERE instr(records.key, prefix.value) = 1
    )
"""
_ADD_SIGNAL = """
    INSERT OR IGNORE INTO records SELECT id, ?, ? FROM tasks
    WHERE id = ? AND state IN (SELECT value FROM json_each(?)) AND status_at = ifnull(?, status_at)
"""
COUNT_SIGNAL = f"""
    UPDATE tasks SET signals = signals + 1, revision = iif(owned, revision, {NEW_REVISION}),
        due_at = iif(owned, NULL, 0)
    WHERE id = ?
"""


def apply_write(db: Connection, write: Write, now: int) -> WriteResult:
    row, receipt, places = write.row, write.receipt, write.places
    if receipt and not _add_receipt(db, receipt, row.id, now):
        return _unless_written(db, row, WriteResult.DUPLICATE)
    due_at = None if write.owned else write.due_in
    if due_at and due_at != IN_LINE:
        due_at += now
    plain_due_at = due_at if write.erase_except is None else None
    is_shut_out = places and not all(lanes.is_open(db, place) for place in places.seize)
    if is_shut_out or not _put_row(db, write, plain_due_at):
        _take_back(db, receipt)
        return _unless_written(db, row, WriteResult.CONFLICT)

    if write.segment:
        db.execute("INSERT INTO log VALUES (?, ?, ?, ?, ?)", (row.id, row.seq, *write.segment))
    if write.records:
        records = [(row.id, key, value) for key, value in write.records.items()]
        db.executemany("REPLACE INTO records VALUES (?, ?, ?)", records)
    if write.operations:
        db.executemany(_PUT_OPERATION, [(row.id, *each) for each in write.operations])
    if write.tokens:
        db.executemany("REPLACE INTO tokens VALUES (?, ?)", [(n, row.id) for n in write.tokens])
    if places:
        lanes.change_places(db, row.id, places)
    if write.memory:
        change_memory(db, (row.context_id, row.agent, row.caller), write.memory)
    if write.snapshot is not None:
        db.execute("REPLACE INTO snapshots VALUES (?, ?)", (row.id, write.snapshot))
        db.execute("UPDATE tasks SET folded_at = ? WHERE id = ?", (now, row.id))
    if write.webhook:
        put_webhook(db, write.webhook, now)
    if write.failure:
        db.execute("REPLACE INTO failures VALUES (?, ?, ?)", (row.id, *write.failure))
    elif write.dismiss:
        db.execute("DELETE FROM failures WHERE task_id = ?", (row.id,))
    if write.erase_except is not None:
        _erase(db, write, list(write.erase_except), due_at)
    return WriteResult.WRITTEN


def _put_row(db: Connection, write: Write, due_at: int | None) -> int:
    row, owned, expected = write.row, write.owned, write.expected
    if expected is None:
        return db.execute(_INSERT_TASK, (*row, owned, due_at)).rowcount
    if owned and not write.segment:
        progress = row.revision, row.crashes, row.worked, row.size, row.code, row.executing
        where = row.id, expected, row.held_at, row.origin
        if db.execute(_UPDATE_PROGRESS, (*progress, row.signals_read, *where)).rowcount:
            return 1
    due = row.signals_read, None if owned else 0, due_at
    return db.execute(_UPDATE_TASK, (*row[_CHANGING:], owned, *due, row.id, expected)).rowcount


def change_memory(
    db: Connection, whose: tuple[str, str, str], values: Mapping[str, bytes | None]
) -> None:
    """`whose` is a context, an agent and a caller."""
    for key, value in values.items():
        where = (*whose, key)
        db.execute(
            "DELETE FROM memory WHERE (context_id, agent, caller, key) = (?, ?, ?, ?)", where
        )
        if value is not None:
            db.execute("INSERT INTO memory VALUES (?, ?, ?, ?, ?)", (*where, value))


def apply_signal(db: Connection, signal: Signal, now: int) -> WriteResult:
    task_id, key, value, states, status_at, receipt = signal
    if receipt and not _add_receipt(db, receipt, task_id, now):
        return WriteResult.DUPLICATE
    if not db.execute(_ADD_SIGNAL, (key, value, task_id, json_list(states), status_at)).rowcount:
        _take_back(db, receipt)
        return WriteResult.CONFLICT
    db.execute(COUNT_SIGNAL, (task_id,))
    return WriteResult.WRITTEN


def _add_receipt(db: Connection, receipt: Receipt, task_id: str, now: int) -> bool:
    return db.execute(_INSERT_RECEIPT, (receipt.key, task_id, receipt.expires_at, now)).rowcount > 0


def _take_back(db: Connection, receipt: Receipt | None) -> None:
    if receipt:
        db.execute("DELETE FROM receipts WHERE key = ?", (receipt.key,))


def _erase(db: Connection, write: Write, kept: list[str], due_at: int | None) -> None:
    task_id = write.row.id
    if write.erase_privacy is not None:
        private = "task_id = ? AND privacy >= ? AND NOT owed"
        query = f"UPDATE operations SET payload = x'' WHERE {private}"
        db.execute(query, (task_id, write.erase_privacy))
        db.execute("INSERT OR IGNORE INTO expiring VALUES (?, ?)", (task_id, write.row.status_at))
    if db.execute("SELECT 1 FROM operations WHERE task_id = ? AND owed", (task_id,)).fetchone():
        kept += write.kept_while_owing
        db.execute("UPDATE tasks SET due_at = ifnull(due_at, ?) WHERE id = ?", (due_at, task_id))
    db.execute(ERASE_RECORDS, (task_id, json_list(kept)))


def _unless_written(db: Connection, row: TaskRow, refusal: WriteResult) -> WriteResult:
    same = db.execute("SELECT 1 FROM tasks WHERE id = ? AND revision = ?", (row.id, row.revision))
    return WriteResult.WRITTEN if same.fetchone() else refusal
