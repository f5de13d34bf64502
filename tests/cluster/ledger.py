"""The tests' side of the witness agent."""

import json
from pathlib import Path
from typing import NamedTuple

WITNESS = Path(__file__).with_name("witness.py")


class Entry(NamedTuple):
    key: str
    what: str
    value: str | None
    pid: int


class Ledger:
    def __init__(self, folder):
        self._path = folder / "ledger"
        self._path.touch()

    def entries(self):
        whole_lines = self._path.read_text().split("\n")[:-1]
        return [Entry(*json.loads(line)) for line in whole_lines]

    def pids(self, key, what="called"):
        """The process of each such entry."""
        return [entry.pid for entry in self.entries() if entry[:2] == (key, what)]


def chunk_text(name, chunks=1):
    return "".join(f"{name}{number} " for number in range(chunks))
