"""The examples that a recipe trains and validates on."""

import csv
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from finetune.data.example import Example
from finetune.errors import UserError
from finetune.recipe import DataRecipe


class Examples:
    """A sequence of examples."""

    def __init__(self, pairs: list[tuple[np.ndarray, np.ndarray]]) -> None:
        self._pairs = pairs
        self.lengths = np.array([len(tokens) for tokens, _ in pairs], np.int64)
        self.target_counts = np.array([targets.sum() for _, targets in pairs], np.int64)
        self.fingerprint = hashlib.sha256(b"".join(a.tobytes() + b.tobytes() for a, b in pairs)).hexdigest()

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> Example:
        return Example(int(index), *self._pairs[index])


@dataclass(frozen=True)
class Dataset:
    train: Examples
    valid: Examples
    notes: tuple[str, ...]


def load_dataset(data: DataRecipe, model_folder: Path, seed: int) -> Dataset:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_folder, trust_remote_code=False)

    def read(paths: list[Path]) -> list[tuple[np.ndarray, np.ndarray]]:
        pairs = (_encode(row, data, tokenizer) for path in paths for row in _rows(path))
        return [pair for pair in pairs if len(pair[0])]

    paths = [Path(name) for name in data.train]
    train = read([path / "train.jsonl" if path.is_dir() else path for path in paths])
    own = [path / "valid.jsonl" for path in paths if (path / "valid.jsonl").is_file()]
    valid = read([*map(Path, data.valid)] if isinstance(data.valid, tuple) else own if data.valid == "auto" else [])
    if isinstance(data.valid, float) or (data.valid == "auto" and not own):
        count = int(len(train) * data.valid) if isinstance(data.valid, float) else min(200, len(train) // 20)
        held = set(np.random.RandomState(seed % 2**32).permutation(len(train))[:count].tolist())
        train, valid = [p for i, p in enumerate(train) if i not in held], [train[i] for i in sorted(held)]
    if not train:
        raise UserError(f"no row of data.train has a target within data.max_length ({data.max_length})")
    return Dataset(Examples(train), Examples(valid), ())


def _rows(path: Path) -> list[dict[str, Any]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            if path.suffix == ".csv":
                return list(csv.DictReader(file))
            return json.load(file) if path.suffix == ".json" else [json.loads(line) for line in file if line.strip()]
    except (OSError, ValueError) as error:
        raise UserError(f"can't read {path}: {error}") from error


def _encode(row: dict[str, Any], data: DataRecipe, tokenizer: Any) -> tuple[np.ndarray, np.ndarray]:
    row = {key: row[name] for key, name in data.columns.items()} or row
    messages = row.get("messages")
    for prompt, completion in (("prompt", "completion"), ("question", "answer")):
        if prompt in row and completion in row:
            messages = [{"role": "user", "content": row[prompt]}, {"role": "assistant", "content": row[completion]}]
    if messages is None:
        tokens = [*tokenizer.encode(row["text"]), tokenizer.eos_token_id]
        targets = np.ones(len(tokens), bool)
    else:
        if data.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": data.system}, *messages]

        def ids(count: int, prompt: bool = False) -> list[int]:
            return tokenizer.apply_chat_template(messages[:count], add_generation_prompt=prompt, return_dict=False)

        tokens = ids(len(messages))
        targets = np.full(len(tokens), data.train_on == "all")
        turns = [i for i, message in enumerate(messages) if i and message["role"] == "assistant"]
        for turn in turns[-1:] if data.train_on == "last" else turns:
            start = len(ids(turn, True))
            targets[start : tokens.index(tokenizer.eos_token_id, start) + 1] = True
    targets[0] = False
    end = np.flatnonzero(targets[: data.max_length]).max(initial=-1) + 1
    return np.array(tokens[:end], np.int32), targets[:end]
