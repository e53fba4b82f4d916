"""What a run tells whoever reports on it."""

from dataclasses import dataclass
from pathlib import Path

from finetune.planning.plan import Plan
from finetune.recipe import Recipe
from finetune.scaling import Measurements


@dataclass(frozen=True)
class Started:
    recipe: Recipe
    plan: Plan
    hosts: tuple[str, ...]  # by rank
    step: int  # done before this start
    steps: int
    baseline: Measurements | None = None


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Prepared:
    """Progress of the pass that fills the frozen cache."""

    tokens: int
    total: int
    peak_memory: tuple[int, ...]  # by rank


@dataclass(frozen=True)
class Preference:
    accuracy: float  # the share of pairs whose margin is above zero; a tie counts half
    margin: float  # the mean


@dataclass(frozen=True)
class AgainstBaseline:
    speed_up: float
    efficiency: float


@dataclass(frozen=True)
class Stepped:
    step: int
    loss: float  # the mean over the step's targets or pairs, before the update
    grad_norm: float  # before clipping
    lr: float
    tokens: int
    target_tokens: int
    seconds: float
    skipped: bool  # the loss or the gradient was not finite, so nothing was updated
    # By rank:
    peak_memory: tuple[int, ...]
    rank_tokens: tuple[int, ...]
    compute_seconds: tuple[float, ...]
    transfer_seconds: tuple[float, ...]
    wait_seconds: tuple[float, ...]
    against_baseline: AgainstBaseline | None = None
    preference: Preference | None = None


@dataclass(frozen=True)
class Evaluated:
    step: int
    loss: float
    preference: Preference | None = None


@dataclass(frozen=True)
class Ended:
    step: int
    steps: int
    folder: Path
    signal: int = 0  # that stopped the run before its end


Event = Started | Note | Prepared | Stepped | Evaluated | Ended
