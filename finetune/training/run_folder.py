"""Claims a run's folder on rank 0, and decides whether the run starts, resumes or is refused."""

import fcntl
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from finetune.errors import UserError
from finetune.model.adapter_files import ADAPTER, ADAPTER_CONFIG
from finetune.model.files import ModelFiles
from finetune.planning.plan import Plan
from finetune.recipe import Recipe
from finetune.recipe.reading import recipe_yaml
from finetune.storage import replacing
from finetune.training.checkpoints import Checkpoints, Identity
from finetune.training.source import Source

# Keys, and whole sections, that don't decide the result. `model` and `data` are compared by their contents.
MAY_CHANGE = (
    "output",
    "remote_code",
    "runtime.",
    "wandb.",
    "batch.per_node",
    "batch.split",
    "train.eval_every",
    "train.save_every",
    "train.patience",
    "model",
    "data.",
)
LENGTH = ("train.steps", "train.epochs")
OURS = (ADAPTER, ADAPTER_CONFIG, "recipe.yaml", "plan.json", "metrics.jsonl")
LOCK = ".lock"


class RunFolder:
    """Nothing is created or changed until `begin`, so a run that is refused leaves no trace."""

    def __init__(self, output: str) -> None:
        self.path = Path(output).expanduser()
        self.checkpoints = Checkpoints(self.path)
        self._lock: Any = None
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"output is {output}, which is a file: name a folder")
        ours = (self.path / LOCK).exists() or bool(self.checkpoints.folders())
        if ours:
            self._claim()
        self.resumed, self._damaged = self.checkpoints.latest()
        if self._damaged and not self.resumed:
            raise UserError(
                f"every checkpoint in {self.checkpoints.folder} is damaged: set another output to start again"
            )
        # A run that ended before its first save has nothing to lose.
        kept = [name for name in ((ADAPTER,) if ours else OURS) if (self.path / name).exists()]
        if kept and not self.resumed:
            raise UserError(
                f"{self.path} holds {kept[0]}, but no checkpoint to resume from: set another output"
                + (f", with lora.init_from={self.path} to go on from it" if kept[0] == ADAPTER else "")
            )

    def with_stored_batch(self, recipe: Recipe, resolved: Recipe | None) -> Recipe:
        """The first sum of `batch.per_node` holds for the whole run. `resolved` has today's, if it suits the hosts."""
        assert self.resumed
        size = self.resumed.identity.recipe["batch"]["size"]
        if recipe.batch.per_node is None or (resolved and resolved.batch.size == size):
            return resolved or recipe
        return replace(recipe, batch=replace(recipe.batch, size=size, per_node=None, split="auto"))

    def require_same(self, now: Identity) -> None:
        if not self.resumed:
            return
        then = self.resumed.identity
        old, new = _by_key(then.recipe), _by_key(now.recipe)
        # A key that a later release added was at its default.
        differing = {
            key: f"{key} was {json.dumps(old[key])} and is {json.dumps(new[key])}"
            for key in old
            if old[key] != new[key]
        }
        changes = [text for key, text in differing.items() if not key.startswith(MAY_CHANGE + LENGTH)]
        if (then.revision, then.model) != (now.revision, now.model):
            changes.append(differing.get("model", "the model's files have changed"))
        if (then.train, then.valid) != (now.train, now.valid):
            keys = [text for key, text in differing.items() if key.startswith("data.")]
            changes += keys or (
                [] if changes else [f"the {'training' if then.train != now.train else 'validation'} data has changed"]
            )
        fresh = f"set another output, with lora.init_from={self.path} to go on from this adapter"
        if changes:
            raise UserError(f"{self.path} holds a different run: {'; '.join(changes)}. Undo that, or {fresh}")
        if then.steps != now.steps and new["optimizer.schedule"] != "constant":
            change = "; ".join(differing[key] for key in LENGTH if key in differing)
            raise UserError(
                f"{change}, but the run's {new['optimizer.schedule']} schedule is for {then.steps} steps: {fresh}"
            )

    def begin(self, recipe: Recipe, plan: Plan) -> list[str]:
        """Writes the recipe and the plan. Returns what the user should know."""
        notes = []
        plan = replace(plan, after_step=self.resumed.progress.step if self.resumed else 0)
        try:
            if not self._lock:
                self.path.mkdir(parents=True, exist_ok=True)
                self._claim()
                if self.checkpoints.folders():
                    raise UserError(f"another job has just used {self.path}: run the command again")
            elif not self.resumed:
                notes.append(f"The earlier run in {self.path} saved nothing, so this one starts from step 1.")
            for name, text in (("recipe.yaml", recipe_yaml(recipe)), ("plan.json", plan.json())):
                with replacing(self.path / name) as path:
                    path.write_text(text, encoding="utf-8")
            for folder in self._damaged:
                aside = self.checkpoints.set_aside(folder)
                notes.append(f"{folder} is damaged, so the one before it is used. It is kept as {aside.name}.")
        except OSError as error:
            raise UserError(f"can't write in {self.path}: {error.strerror}") from error
        return notes

    def _claim(self) -> None:
        """The system drops the lock when this process ends, however it ends."""
        try:
            self._lock = (self.path / LOCK).open("a")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another job is training in {self.path}: stop it, or set another output") from None
        except OSError as error:
            raise UserError(f"can't write in {self.path}: {error.strerror}") from error


def identity_of(source: Source, files: ModelFiles) -> Identity:
    recipe, data = json.loads(json.dumps(asdict(source.recipe))), source.dataset
    return Identity(
        recipe, source.steps, data.train.fingerprint, data.valid.fingerprint, files.revision, files.samples()
    )


def _by_key(recipe: dict[str, Any]) -> dict[str, Any]:
    sections = {name: value if isinstance(value, dict) else {"": value} for name, value in recipe.items()}
    return {f"{name}.{key}".rstrip("."): value for name, section in sections.items() for key, value in section.items()}
