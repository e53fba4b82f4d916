"""The unit of training data."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Example:
    """At least two tokens, of which at least one is a target. The first never is: nothing predicts it."""

    index: int  # its place in its set; dropout is keyed by it
    tokens: np.ndarray  # int32 [length]
    targets: np.ndarray  # bool [length]: the tokens that the loss scores
