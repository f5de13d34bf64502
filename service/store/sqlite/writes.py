"""How one Write becomes rows."""

from sqlite3 import Connection

from a2ad.core.lifecycle import ACTIVE, TERMINAL

from ..contract import Outcome, TaskRow, Write
from .outbox import put_webhook

# OR IGNORE, because a statement that cannot abort halfway needs no journal of its own.
_INSERT_TASK = f"INSERT OR IGNORE INTO tasks VALUES ({'?, ' * len(TaskRow._fields)}?, NULL)"
_UPDATE_TASK = """
    UPDATE OR IGNORE tasks SET state = ?, status_at = ?, seq = ?, revision = ?, crashes = ?,
        worked = ?, size = ?, folded = ?, origin = ?, due_at = ?
    WHERE id = ? AND revision = ?
"""
_CHANGING = TaskRow._fields.index("state")
_INSERT_RECEIPT = """
    INSERT INTO receipts VALUES (?, ?, ?)
    ON CONFLICT DO UPDATE SET task_id = excluded.task_id, expires_at = excluded.expires_at
    WHERE expires_at <= ? OR NOT EXISTS (SELECT 1 FROM tasks WHERE id = receipts.task_id)
"""


def apply_write(db: Connection, write: Write, now: int) -> Outcome:
    row, receipt = write.row, write.receipt
    if receipt:
        values = (receipt.key, row.id, receipt.expires_at, now)
        if not db.execute(_INSERT_RECEIPT, values).rowcount:
            return _unless_written(db, row, Outcome.DUPLICATE)
    due_at = now if not write.owned and row.state in ACTIVE else None
    if write.expected is None:
        changed = db.execute(_INSERT_TASK, (*row, due_at))
    else:
        changed = db.execute(_UPDATE_TASK, (*row[_CHANGING:], due_at, row.id, write.expected))
    if not changed.rowcount:
        if receipt:
            db.execute("DELETE FROM receipts WHERE key = ?", (receipt.key,))
        return _unless_written(db, row, Outcome.CONFLICT)

    if write.segment:
        db.execute("INSERT INTO log VALUES (?, ?, ?, ?, ?)", (row.id, row.seq, *write.segment))
    if write.records and row.state not in TERMINAL:
        records = [(row.id, key, value) for key, value in write.records.items()]
        db.executemany("REPLACE INTO records VALUES (?, ?, ?)", records)
    if write.snapshot is not None:
        db.execute("REPLACE INTO snapshots VALUES (?, ?)", (row.id, write.snapshot))
        db.execute("UPDATE tasks SET folded_at = ? WHERE id = ?", (now, row.id))
    if write.webhook:
        put_webhook(db, write.webhook, now)
    if write.failure:
        db.execute("REPLACE INTO failures VALUES (?, ?, ?)", (row.id, *write.failure))
    return Outcome.WRITTEN


def _unless_written(db: Connection, row: TaskRow, refusal: Outcome) -> Outcome:
    same = db.execute("SELECT 1 FROM tasks WHERE id = ? AND revision = ?", (row.id, row.revision))
    return Outcome.WRITTEN if same.fetchone() else refusal
