"""Checkpoints on rank 0's disk. One is a folder that appears whole or not at all; docs/runs.md has the format."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file, save

from finetune.errors import UserError
from finetune.model.adapter_files import ADAPTER, ADAPTER_CONFIG, Tensors
from finetune.storage import replacing

FORMAT = 1
KEPT = 3  # the latest ones, beside the best
STATE = "state.json"


@dataclass(frozen=True)
class Progress:
    """Where a run stands. The data order and dropout follow from the seed and `step`."""

    step: int = 0
    updates: int = 0  # steps that weren't skipped
    skipped_in_a_row: int = 0
    warmup: int = 0  # in steps; it stays as it was when a run is extended
    best_step: int = 0
    best_loss: float | None = None  # on the validation set, after at least one step
    stale_evaluations: int = 0  # since the best


@dataclass(frozen=True)
class Identity:
    """What a run must still be for its checkpoints to apply."""

    recipe: dict[str, Any]
    steps: int
    train: str  # fingerprints of the data
    valid: str
    revision: str | None
    model: dict[str, str]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    progress: Progress
    identity: Identity

    def adapter(self) -> Tensors:
        return load_file(self.folder / ADAPTER)

    def optimizer(self, block: int) -> Tensors:
        return load_file(self.folder / _optimizer_file(block))


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self._run, self.folder = run, run / "checkpoints"

    def folders(self) -> list[Path]:
        """Oldest first."""
        return sorted(path for path in self.folder.glob("step-*") if path.name[5:].isdigit())

    def latest(self) -> tuple[Checkpoint | None, list[Path]]:
        """The newest sound checkpoint, and the damaged ones after it."""
        damaged: list[Path] = []
        for folder in reversed(self.folders()):
            if checkpoint := _read(folder):
                return checkpoint, damaged
            damaged.append(folder)
        return None, damaged

    def save(
        self,
        progress: Progress,
        identity: Identity,
        config: dict[str, Any],
        blocks: Iterable[tuple[int, Tensors, Tensors]],
    ) -> None:
        """`blocks` gives each block's parameters and optimizer state, so that only one block's state is in memory."""
        scratch, final = self.folder / "unfinished", self._folder_of(progress.step)
        digests: dict[str, str] = {}

        def write(name: str, data: bytes) -> None:
            digests[name] = hashlib.sha256(data).hexdigest()
            with replacing(scratch / name) as path:
                path.write_bytes(data)

        try:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(parents=True)
            adapter: Tensors = {}
            for block, parameters, state in blocks:
                adapter |= parameters
                write(_optimizer_file(block), save(state))
            write(ADAPTER, save(adapter))
            write(ADAPTER_CONFIG, json.dumps(config, indent=2).encode())
            body = {
                "format": FORMAT,
                "progress": asdict(progress),
                "identity": asdict(identity),
                "digests": dict(digests),
            }
            write(STATE, json.dumps({**body, "digest": _digest_of(body)}, indent=2).encode())
            scratch.rename(final)
            _sync(self.folder)
            self.publish(progress.step)
        except OSError as error:
            shutil.rmtree(scratch, ignore_errors=True)
            raise UserError(
                f"can't save step {progress.step} in {self._run}: {error.strerror or error}. "
                "Earlier checkpoints are whole: free some space and run the same command again"
            ) from error
        for folder in self.folders()[:-KEPT]:
            if folder != self._folder_of(progress.best_step):
                shutil.rmtree(folder.rename(scratch))  # renamed first, so that a kill leaves no half of it

    def publish(self, step: int) -> None:
        """Makes that step's adapter the run folder's."""
        for name in (ADAPTER_CONFIG, ADAPTER):
            with replacing(self._run / name) as path:
                shutil.copyfile(self._folder_of(step) / name, path)

    def publish_if_behind(self, step: int) -> None:
        """For a run that was killed between its last save and `publish`. A file that the user put there stays."""
        published = self._run / ADAPTER
        ours = (_digest(folder / ADAPTER) for folder in self.folders() if (folder / ADAPTER).exists())
        if _read(self._folder_of(step)) and (not published.exists() or _digest(published) in ours):
            self.publish(step)

    def set_aside(self, damaged: Path) -> Path:
        names = (damaged.with_name(f"damaged-{n}-{damaged.name}") for n in range(1, 10**6))
        return damaged.rename(next(name for name in names if not name.exists()))

    def _folder_of(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"


def _read(folder: Path) -> Checkpoint | None:
    """None if it is damaged."""
    try:
        body = json.loads((folder / STATE).read_bytes())
        if body["format"] > FORMAT:
            raise UserError(f"{folder} has format {body['format']}, from a later release: upgrade finetune")
        if body.pop("digest") != _digest_of(body) or any(_digest(folder / n) != d for n, d in body["digests"].items()):
            return None
        return Checkpoint(folder, Progress(**body["progress"]), Identity(**body["identity"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _optimizer_file(block: int) -> str:
    return f"optimizer-{block:03d}.safetensors"


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest_of(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
