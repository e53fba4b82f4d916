"""`finetune train`"""

import shlex
import sys
from argparse import Namespace
from collections.abc import Callable

from finetune.cluster.checkup import device_traps
from finetune.cluster.start import run_on_cluster
from finetune.cluster.world import World
from finetune.events import Ended, Event, Note
from finetune.training.signals import StopRequest

# What needs mlx-lm is imported inside the functions, so that ranks that only sleep don't load it.


def run(args: Namespace) -> int:
    stop = StopRequest()

    def work(world: World) -> int:
        if not args.baseline:
            return train_recipe(world, args.recipe, stop)
        from finetune.commands.scale import baseline

        baseline(world, args.recipe)
        return 0

    return run_on_cluster(work)


def train_recipe(world: World, words: list[str], stop: StopRequest) -> int:
    """`words` are rank 0's recipe and overrides."""
    from finetune.report.metrics import MetricsFile
    from finetune.report.terminal import Terminal
    from finetune.report.wandb_feed import WandbFeed
    from finetune.training.loop import train
    from finetune.training.run import final_step, open_run, plan_job

    root = open_run(words, world.names) if world.is_root else None
    if world.broadcast(root.finished if root else None, bool):
        if root:
            root.folder.checkpoints.publish_if_behind(final_step(root.source.recipe, root.progress))
            print(f"The run in {root.folder.path} is finished: {root.progress.step} steps.", file=sys.stderr)
        return 0
    traps = zip(world.names, world.gather(device_traps(), list[str]), strict=True)
    warnings = dict.fromkeys(f"On {host}, {trap}." for host, found in traps for trap in found)
    job = plan_job(world, *((root.source.recipe, root.model, root.source) if root else (None, None, None)))
    command = shlex.join(world.broadcast(words, list[str]))
    world.watch.advice = f"To resume, on these hosts or others, launch again: finetune train {command}"

    listeners: list[Callable[[Event], None]] = []
    if root:
        terminal = Terminal()
        for text in [*warnings, *root.notes, *root.folder.begin(job.recipe, job.plan)]:
            terminal(Note(text))
        listeners = [MetricsFile(root.folder.path), terminal, WandbFeed()]
    status = 0
    for event in train(world, job, root, stop):
        for listener in listeners:
            listener(event)
        if isinstance(event, Ended) and event.signal:
            status = 128 + event.signal
    if root and not status:
        from finetune.report.page import write_run_page

        print(write_run_page(root.folder.path), file=sys.stderr)
    return status
