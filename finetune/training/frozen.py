"""The frozen cache: what the blocks below the lowest adapter make of each example, on rank 0's disk."""

import hashlib
import json
import sqlite3
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path

import numpy as np

from finetune.data.example import Example
from finetune.errors import UserError
from finetune.storage import cache_folder, free_space

FORMAT = 1
MAX_ENTRY_BYTES = 10**9  # SQLite's limit


class FrozenCache:
    """One SQLite file for each `key`: its transactions make it safe against a kill, and for jobs side by side."""

    def __init__(self, model: str, key: dict[str, object]) -> None:
        """`key` holds everything beside an example's tokens that the hidden states depend on."""
        digest = hashlib.sha256(json.dumps({**key, "format": FORMAT}, sort_keys=True).encode()).hexdigest()
        self.path = cache_folder("frozen") / f"{Path(model).name[:64]}-{digest[:24]}.sqlite"

    def known(self) -> set[bytes]:
        if not self.path.exists():
            return set()
        try:
            with self._open() as database:
                return {name for (name,) in database.execute("SELECT name FROM states")}
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError:  # damaged, and it can be made again
            self.path.unlink()
            return set()

    def room(self) -> int:
        """Bytes that may be added: all frozen caches together stay within half of the space that they could take."""
        folder = self.path.parent
        free = free_space(folder)
        used = sum(path.stat().st_size for path in folder.glob("*.sqlite"))
        return max(0, (free + used) // 2 - used)

    def put(self, examples: Sequence[Example], states: Sequence[np.ndarray]) -> None:
        rows = [(entry_name(example), state.data) for example, state in zip(examples, states, strict=True)]
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # states can give away the text
            with self._open() as database, database:
                database.executemany("INSERT OR REPLACE INTO states VALUES (?, ?)", rows)
        except (sqlite3.OperationalError, OSError) as error:
            raise UserError(
                f"can't write {self.path}: {error}. Free some space, or set runtime.frozen_cache=never"
            ) from error

    def get(self, examples: Sequence[Example]) -> list[np.ndarray]:
        with self._open() as database:
            rows = [
                database.execute("SELECT state FROM states WHERE name = ?", [entry_name(e)]).fetchone()
                for e in examples
            ]
        if None in rows:
            raise UserError(f"{self.path} was cleared during the run: run the same command again")
        return [np.frombuffer(state, np.uint8) for (state,) in rows]

    def _open(self) -> AbstractContextManager[sqlite3.Connection]:
        database = sqlite3.connect(self.path, timeout=600)
        database.execute("PRAGMA page_size = 65536")
        database.execute("CREATE TABLE IF NOT EXISTS states (name BLOB PRIMARY KEY, state BLOB)")
        return closing(database)


def entry_name(example: Example) -> bytes:
    return hashlib.sha256(example.tokens[:-1].astype("<i4").tobytes()).digest()[:16]
