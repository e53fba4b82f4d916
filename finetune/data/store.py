"""Examples on disk: flat files that are written once and mapped into memory."""

import hashlib
import os
import struct
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from finetune.data.example import Example

ENTRY = np.dtype([("start", "i8"), ("length", "i8"), ("target_count", "i8"), ("group", "i8"), ("digest", "u8")])
_ENTRY = struct.Struct("=4q8s")


@dataclass(frozen=True, eq=False)
class Examples:
    """A sequence of examples, which are read from disk as they are asked for."""

    entries: np.ndarray  # one ENTRY each. Examples of one group come from one chat, and are never held out apart
    tokens: np.ndarray
    targets: np.ndarray

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Example:
        start, length = self.entries[index].item()[:2]
        part = slice(start, start + length)
        return Example(int(index), np.array(self.tokens[part]), np.array(self.targets[part]))

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.array(self.entries["length"])

    @cached_property
    def target_counts(self) -> np.ndarray:
        return np.array(self.entries["target_count"])

    @cached_property
    def fingerprint(self) -> str:
        """Changes when tokens, masks or their order do, and only then."""
        return hashlib.sha256(self.entries["digest"].tobytes()).hexdigest()

    def where(self, chosen: np.ndarray) -> "Examples":
        return replace(self, entries=self.entries[chosen])


def write_examples(folder: Path, examples: Iterable[tuple[int, list[int], bytearray]]) -> None:
    """Stores each (group, tokens, targets)."""
    with (
        (folder / "entries.bin").open("wb") as entries,
        (folder / "tokens.bin").open("wb") as token_file,
        (folder / "targets.bin").open("wb") as target_file,
    ):
        start = 0
        for group, tokens, targets in examples:
            packed = array("i", tokens).tobytes()
            digest = hashlib.blake2b(packed + targets, digest_size=8).digest()
            entries.write(_ENTRY.pack(start, len(tokens), targets.count(1), group, digest))
            token_file.write(packed)
            target_file.write(targets)
            start += len(tokens)
        for file in (entries, token_file, target_file):  # or a power cut could leave a cache of zeros
            file.flush()
            os.fsync(file.fileno())


def open_examples(folder: Path) -> Examples:
    def mapped(name: str, kind: np.dtype) -> np.ndarray:
        path = folder / name
        return np.memmap(path, kind, mode="r") if path.stat().st_size else np.empty(0, kind)

    return Examples(
        mapped("entries.bin", ENTRY), mapped("tokens.bin", np.dtype("i4")), mapped("targets.bin", np.dtype(bool))
    )
