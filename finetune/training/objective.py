"""The loss as a function of each example's summed cross-entropy. So one step serves every objective: an example's
gradient is that of its cross-entropy, times a weight."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from operator import add

import numpy as np

from finetune.data.example import Example
from finetune.events import Preference
from finetune.recipe import Recipe
from finetune.training.feed import Batch


@dataclass(frozen=True)
class Score:
    """Sums over examples."""

    loss: float = 0
    count: int = 0  # targets, or pairs
    entropy: float = 0  # cross-entropy of the targets, without the rejected answers'
    targets: int = 0
    wins: float = 0
    margin: float = 0

    def __add__(self, other: "Score") -> "Score":
        return Score(*map(add, astuple(self), astuple(other)))

    @property
    def mean(self) -> float:
        return self.loss / self.count

    @property
    def preference(self) -> Preference:
        return Preference(self.wins / self.count, self.margin / self.count)


class Objective:
    def __init__(self, recipe: Recipe, batch: Batch, references: Mapping[int, float] | None) -> None:
        """`references` has the base model's cross-entropies by example; None if the base model is what is scored."""
        self._kind, self._beta, self._references = recipe.objective, recipe.beta, references
        # Weights are brought near 1, or 16-bit gradients would underflow.
        self._boost = {"sft": 1, "dpo": 1 / recipe.beta, "orpo": batch.targets / len(batch.examples)}[self._kind]
        # Turns the gradients, summed over the cluster, into those of the mean loss.
        self.divisor = self._boost * (len(batch.examples) / 2 if recipe.paired else batch.targets)

    @np.errstate(all="ignore")  # the trainer deals with what isn't finite
    def score(
        self, examples: Sequence[Example], losses: np.ndarray, counts: np.ndarray
    ) -> tuple[Score, np.ndarray | None]:
        """With each example's weight, or None where all are 1."""
        if self._kind == "sft":
            return Score(float(losses.sum()), int(counts.sum()), float(losses.sum()), int(counts.sum())), None
        if self._kind == "dpo":
            base = losses if self._references is None else np.array([self._references[e.index] for e in examples])
            rewards, slopes = self._beta * (base - losses), np.full(len(losses), self._beta)
        else:  # the log odds of the mean token's probability
            means = np.maximum(losses / counts, 1e-7)
            rewards, slopes = -np.log(np.expm1(means)), -1 / np.expm1(-means) / counts
        margins = rewards[::2] - rewards[1::2]
        loss = np.logaddexp(0, -margins)
        weights = slopes * np.outer(np.exp(-np.logaddexp(0, margins)), [1, -1]).ravel()
        if self._kind == "orpo":
            loss, weights = losses[::2] / counts[::2] + self._beta * loss, self._beta * weights
            weights[::2] += 1 / counts[::2]
        # Two ways of batching round differently, which must not count as a preference.
        wins = np.where(np.abs(margins) < 1e-4, 0.5, margins > 0)
        sums = float(losses[::2].sum()), int(counts[::2].sum()), float(wins.sum()), float(margins.sum())
        return Score(float(loss.sum()), len(margins), *sums), self._boost * weights
