"""Where caches live, and how a file is replaced without ever being half written."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder(kind: str) -> Path:
    """The folder of one kind of cache. Everything in it can be deleted between runs."""
    return Path(os.environ.get("FINETUNE_CACHE") or user_cache_path("finetune")) / kind


def free_space(path: Path) -> int:
    """On the disk that holds `path`, or would if it were made."""
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a scratch path that becomes `path` if the block succeeds. `durable` also survives a power cut."""
    scratch = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield scratch
        if durable:
            with scratch.open("rb") as file:
                os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
