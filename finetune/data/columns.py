"""Which column of a row plays which part, from the columns' names and `data.columns`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from finetune.data.faults import RowError, excerpt
from finetune.errors import UserError, suggest

# The parts that `data.columns` can assign, each with the names that it is recognised by, best first.
PARTS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input", "user"),
    "completion": ("completion", "output", "response", "solution", "answer", "assistant"),
    "text": ("text",),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "input": ("input", "context"),
    "history": ("history",),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
}
# Each shape's required parts, and its optional ones.
SHAPES: dict[tuple[str, ...], tuple[str, ...]] = {
    ("messages",): ("system", "tools"),
    ("prompt", "completion"): ("system", "tools", "input", "history", "reasoning"),
    ("text",): (),
}
PREFERENCE_SHAPES = {
    ("messages", "chosen", "rejected"): ("system", "tools"),
    ("prompt", "chosen", "rejected"): ("system", "tools", "input", "history"),
    ("chosen", "rejected"): ("system", "tools"),
}
# Beside `text`, these say that the text is half of a pair.
LABELS = ("label", "labels", "label_text", "category", "class", "intent", "sentiment", "target", "summary")


@dataclass(frozen=True)
class Layout:
    columns: dict[str, str]  # part -> the row's own key
    unused: tuple[str, ...]


def plain_name(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


class Columns:
    """Recognises rows by their keys."""

    def __init__(self, assigned: Mapping[str, str], paired: bool = False) -> None:
        self._paired = paired
        self._assigned = {plain_name(part): name for part, name in assigned.items()}
        for part in self._assigned:
            if part not in PARTS:
                meant = [known for known, names in PARTS.items() if part in names]
                hint = f"did you mean {meant[0]}?" if meant else suggest(part, PARTS)
                raise UserError(f"data.columns maps a part to a column's name, and {part} is no part: {hint}")
        shapes = PREFERENCE_SHAPES if paired else SHAPES
        self._shapes = {needed: rest for needed, rest in shapes.items() if self._assigned.keys() <= {*needed, *rest}}
        if not self._shapes:
            valid = (
                "for this objective, give chosen and rejected, with prompt or messages"
                if paired
                else "give messages, or prompt and completion, or text alone (chosen and rejected need objective=dpo)"
            )
            raise UserError(f"data.columns has {' and '.join(self._assigned)}, which don't go together: {valid}")
        self.layout = lru_cache(maxsize=256)(self._layout)

    def score(self, keys: tuple[str, ...]) -> int:
        """How many of a would-be header's names have a meaning."""
        wanted = {plain_name(name) for name in self._assigned.values()}
        known = wanted | {name for names in PARTS.values() for name in names}
        names = {plain_name(key) for key in keys}
        alone = wanted | {*PARTS["text"], *PARTS["messages"]}
        return len(names & known) if len(names & known) > 1 else len(names & alone)

    def _layout(self, keys: tuple[str, ...]) -> Layout:
        by_name: dict[str, list[str]] = {}
        for key in keys:
            by_name.setdefault(plain_name(key), []).append(key)

        def key_of(name: str) -> str:
            first, *others = by_name[plain_name(name)]
            if others:
                raise RowError(f"{excerpt(first)} and {excerpt(others[0])} are the same column twice: keep one")
            return first

        for part, name in self._assigned.items():
            if plain_name(name) not in by_name:
                raise RowError(f"data.columns.{part} is {name}, but the row's columns are: {_listed(keys)}")
        assigned = {part: name if name in keys else key_of(name) for part, name in self._assigned.items()}
        if not assigned and not self._paired and {"chosen", "rejected"} <= by_name.keys():
            raise RowError(
                "the row is a preference pair (chosen and rejected), not a supervised example: set objective=dpo or "
                "orpo, or to train on the chosen answers, add "
                f"data.columns={_pair_line(_prompt_among(keys), key_of('chosen'))}"
            )
        for needed in self._shapes:
            columns = dict(assigned)
            # Whoever names the prompt's column has said what the prompt is.
            optional = [part for part in self._shapes[needed] if part != "input" or "prompt" not in assigned]
            for part in (*needed, *optional):
                free = (key_of(name) for name in PARTS[part] if name in by_name)
                if part not in columns and (found := next((key for key in free if key not in columns.values()), None)):
                    columns[part] = found
            if all(part in columns for part in needed):
                unused = tuple(key for key in keys if key not in columns.values())
                if "text" in columns and not assigned:
                    _refuse_half_pair(columns["text"], unused)
                return Layout(columns, unused)
        if self._paired:
            raise RowError(
                f"this objective needs preference pairs, but the row's columns are: {_listed(keys)}. Name them, as in "
                "data.columns='{prompt: question, chosen: better, rejected: worse}', or set objective=sft"
            )
        prompt = _prompt_among(keys)
        completion = next((key for key in reversed(keys) if key != prompt), None)
        line = _pair_line(prompt, completion) if completion else f"'{{text: {_quoted(prompt)}}}'"
        raise RowError(
            f"can't tell what to train on. The row's columns are: {_listed(keys)}. Add the columns' parts, as in "
            f"data.columns={line}; the parts are {', '.join(PARTS)}"
        )


def _refuse_half_pair(text: str, unused: tuple[str, ...]) -> None:
    for key in unused:
        if plain_name(key) in (*LABELS, *PARTS["completion"]):
            raise RowError(
                f"can't tell what to train on. The row's columns are: {_listed((text, *unused))}. To teach "
                f"{excerpt(key)} as the answer, add data.columns={_pair_line(text, key)}; to train on the text alone, "
                f"add data.columns='{{text: {_quoted(text)}}}'"
            )


def _prompt_among(keys: tuple[str, ...]) -> str:
    known = (key for key in keys if plain_name(key) in (*PARTS["prompt"], *PARTS["messages"], "text"))
    return next(known, None) or next((key for key in keys if plain_name(key) != "id"), "COLUMN")


def _pair_line(prompt: str, completion: str) -> str:
    return f"'{{prompt: {_quoted(prompt)}, completion: {_quoted(completion)}}}'"


def _quoted(key: str) -> str:
    return excerpt(key if key.isidentifier() else json.dumps(key, ensure_ascii=False))


def _listed(keys: tuple[str, ...]) -> str:
    return ", ".join(map(excerpt, keys[:40])) or "none"
