"""The training loop. Every rank runs it, and all get the same events."""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from finetune.cluster.world import World
from finetune.data.example import Example
from finetune.errors import UserError
from finetune.events import AgainstBaseline, Ended, Evaluated, Event, Note, Started, Stepped
from finetune.scaling import Measurements, baseline_for
from finetune.training.checkpoints import Progress
from finetune.training.feed import Batch, deal_examples, share_batch
from finetune.training.job import Job
from finetune.training.objective import Score
from finetune.training.optimizer import learning_rate
from finetune.training.preparation import prepare
from finetune.training.run import Root, final_step, out_of_patience
from finetune.training.signals import StopRequest
from finetune.training.source import Source
from finetune.training.state import collect, load_adapter, load_optimizers
from finetune.training.trainer import Trainer

SAVE_SECONDS = 600  # the most work that is at risk, unless one step takes longer
MOST_SKIPS_IN_A_ROW = 3


def train(world: World, job: Job, root: Root | None, stop: StopRequest) -> Iterator[Event]:
    recipe, source = job.recipe, root.source if root else None
    progress = world.broadcast(root.progress if root else None, Progress)
    steps, validation = world.broadcast((source.steps, len(source.dataset.valid)) if source else None, tuple[int, int])
    folder = Path(recipe.output)
    baseline = baseline_for(recipe, job.plan.uses_cache) if root else None
    yield Started(recipe, job.plan, tuple(world.names), progress.step, steps, baseline)

    for event in prepare(world, job, source):
        yield event
        if signal := max(world.gather(stop.signal, int)):
            yield Ended(progress.step, steps, folder, signal)
            return
    trainer = Trainer(world, job)
    load_adapter(trainer, root.adapter if root else None)
    if progress.updates:
        load_optimizers(trainer, root.folder.resumed if root else None, progress.updates)
    if validation and not progress.step:
        yield evaluate(trainer, source, validation, 0)

    stop.listen()
    saved_at, signal = time.monotonic(), 0
    trainer.start_clock()
    for step, batch in batches(world, job, source, range(progress.step + 1, steps + 1)):
        stepped = trainer.step(batch, step, learning_rate(recipe.optimizer, step, steps, progress.warmup))
        skips = progress.skipped_in_a_row + 1 if stepped.skipped else 0
        progress = replace(progress, step=step, updates=progress.updates + (not skips), skipped_in_a_row=skips)
        yield against(baseline, stepped, tuple(world.names))
        if skips:
            examples = ", ".join(str(index + 1) for index in sorted(trainer.suspects))
            problem = f"the loss or gradient of step {step} is not finite, with training examples {examples}"
            if root and (skips >= MOST_SKIPS_IN_A_ROW or (step == steps and not progress.updates)):
                raise UserError(
                    f"{problem} (lines of `finetune data --json`). That is {skips} in a row: "
                    "check the examples, or lower optimizer.lr"
                )
            yield Note(f"Skipped a step: {problem}.")

        if validation and (step % recipe.train.eval_every == 0 or step == steps):
            evaluated = evaluate(trainer, source, validation, step)
            if evaluated.loss < (math.inf if progress.best_loss is None else progress.best_loss):
                progress = replace(progress, best_step=step, best_loss=evaluated.loss, stale_evaluations=0)
            else:
                progress = replace(progress, stale_evaluations=progress.stale_evaluations + 1)
            yield evaluated

        overdue = time.monotonic() - saved_at + stepped.seconds > SAVE_SECONDS
        signal, overdue = (
            max(column) for column in zip(*world.gather((stop.signal, overdue), tuple[int, bool]), strict=True)
        )
        done = step == steps or out_of_patience(recipe, progress)
        if done or signal or overdue or step % recipe.train.save_every == 0 or step == progress.best_step:
            save(trainer, root, progress)
            saved_at = time.monotonic()
        if done and root and final_step(recipe, progress) != step:
            root.folder.checkpoints.publish_if_behind(progress.best_step)
            yield Note(
                f"Validation loss was lowest at step {progress.best_step}, so that step's adapter is the result."
            )
        if done or signal:
            yield Ended(step, steps, folder, 0 if done else signal)
            return
        trainer.start_clock()


def against(baseline: Measurements | None, stepped: Stepped, hosts: tuple[str, ...]) -> Stepped:
    if not baseline:
        return stepped
    rate = stepped.tokens / stepped.seconds
    return replace(
        stepped, against_baseline=AgainstBaseline(rate / baseline.entries[0].rate, rate / baseline.ideal_rate(hosts))
    )


def batches(world: World, job: Job, source: Source | None, steps: range) -> Iterator[tuple[int, Batch]]:
    """Rank 0 deals the next batch, and reads its cached states, while this one is trained."""

    def ready(step: int) -> Batch | None:
        return _dealt(job, source, source.batch(step), job.plan.fixed_shares) if source and step in steps else None

    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(ready, steps.start)
        for step in steps:
            batch, coming = coming.result(), pool.submit(ready, step + 1)
            yield step, share_batch(world, batch)


def evaluate(trainer: Trainer, source: Source | None, count: int, step: int) -> Evaluated:
    """On the validation set, which has `count` examples."""
    size = max(16, 2 * trainer.job.recipe.batch.size)
    parts = source.validation(size) if source else iter(())
    score = Score()
    for _ in range(0, count, size):
        batch = share_batch(trainer.world, _dealt(trainer.job, source, next(parts), False) if source else None)
        score += trainer.score(batch)
    return Evaluated(step, score.mean, score.preference if trainer.job.recipe.paired else None)


def save(trainer: Trainer, root: Root | None, progress: Progress) -> None:
    blocks = collect(trainer)
    if root:
        root.folder.checkpoints.save(progress, root.identity, trainer.job.adapters.config(), blocks)
    for _ in blocks:  # the other ranks' part in it
        pass


def _dealt(job: Job, source: Source, examples: Sequence[Example], fixed_shares: bool) -> Batch:
    homes = deal_examples(examples, job.plan.replicas, job.size, fixed_shares, job.recipe.paired)
    return Batch(examples, homes, source.cache.get(examples) if source.cache else ())
