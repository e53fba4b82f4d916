"""The pass that fills the frozen cache. What it has stored stays, so it resumes where it was stopped."""

from collections.abc import Iterator

import mlx.core as mx

from finetune.cluster.world import World
from finetune.events import Prepared
from finetune.training.feed import Batch, deal_examples, share_batch
from finetune.training.job import Job
from finetune.training.source import Source
from finetune.training.step import Worker


def prepare(world: World, job: Job, source: Source | None) -> Iterator[Prepared]:
    """`source` is None on all ranks but the first."""
    replicas = job.plan.prepare
    if not replicas:
        return
    worker = Worker(world, job, replicas)
    size = sum(replica.batch for replica in replicas)
    places = source.unprepared if source else []
    count, total = world.broadcast(
        (len(places), int(source.used_lengths[places].sum())) if source else None, tuple[int, int]
    )
    done = 0
    yield Prepared(done, total, tuple(world.gather(mx.get_peak_memory(), int)))
    for start in range(0, count, size):
        batch = None
        if source:
            examples = [source.used(place) for place in places[start : start + size]]
            batch = Batch(examples, deal_examples(examples, replicas, job.size, fixed_shares=False))
        batch = share_batch(world, batch)
        outputs = worker.run(batch, None).outputs
        world.barrier()
        states = [
            world.carry(
                outputs.pop(e.index, None), (len(e.tokens) - 1) * job.row_bytes, replicas[home].stages[-1].rank, 0
            )
            for e, home in zip(batch.examples, batch.homes, strict=True)
        ]
        if source and source.cache:
            source.cache.put(batch.examples, [state for state in states if state is not None])
        done += batch.tokens - len(batch.examples)
        yield Prepared(done, total, tuple(world.gather(mx.get_peak_memory(), int)))
    job.network.release_all()
    mx.clear_cache()
    mx.reset_peak_memory()  # training has a plan of its own
