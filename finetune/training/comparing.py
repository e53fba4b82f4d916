"""Scores the base and the tuned model on the same examples, on any cluster."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from finetune.cluster.world import World
from finetune.errors import UserError
from finetune.events import Prepared
from finetune.training.loop import batches
from finetune.training.objective import Score
from finetune.training.preparation import prepare
from finetune.training.result import Result
from finetune.training.run import plan_job
from finetune.training.scorer import Scorer
from finetune.training.source import Source, read_data
from finetune.training.state import load_adapter


@dataclass(frozen=True)
class Compared:
    """The scores so far."""

    base: Score
    tuned: Score
    done: int  # batches
    total: int


def compare(world: World, result: Result | None) -> Iterator[Prepared | Compared]:
    """`result` is rank 0's."""
    source = _validation_source(result, world.size) if result else None
    job = plan_job(world, source.recipe if source else None, result.model if result else None, source, trains=False)
    yield from prepare(world, job, source)
    scorer = Scorer(world, job)
    load_adapter(scorer, result.adapter if result else None)
    total = world.broadcast(source.per_epoch if source else None, int)
    base = tuned = Score()
    for done, batch in batches(world, job, source, range(1, total + 1)):
        base += scorer.score_base(batch)
        tuned += scorer.score(batch)
        yield Compared(base, tuned, done, total)


def _validation_source(result: Result, ranks: int) -> Source:
    """To the planner this is two epochs over the validation set, one for each model."""
    recipe, data = result.recipe, result.recipe.data
    if isinstance(data.valid, tuple):  # the training data may be gone by now
        data = replace(data, train=data.valid)
    dataset = read_data(replace(recipe, data=data), result.model.network.files)
    if not len(dataset.valid):
        raise UserError("the run has no validation set: add data.valid=FILE to the command")
    batch = replace(recipe.batch, size=max(16, 2 * ranks), per_node=None)
    recipe = replace(recipe, batch=batch, train=replace(recipe.train, epochs=2, steps=None))
    return Source(recipe, replace(dataset, train=dataset.valid, valid=dataset.valid.where(dataset.valid.lengths < 0)))
