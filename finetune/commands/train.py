"""`finetune train`"""

import shlex
import signal
import sys
from argparse import Namespace
from collections.abc import Callable

from finetune.cluster.start import run_on_cluster
from finetune.cluster.world import World
from finetune.events import Ended, Event, Note
from finetune.training.signals import StopRequest


def run(args: Namespace) -> int:
    # Until there is something to save, Ctrl-C and SIGTERM end the job at once.
    stop = StopRequest((signal.SIGUSR1,))
    return run_on_cluster(lambda world: _train(world, args.recipe, stop))


def _train(world: World, words: list[str], stop: StopRequest) -> int:
    # Imported here, so that ranks that only sleep don't load mlx-lm.
    from finetune.report.metrics import MetricsFile
    from finetune.report.terminal import Terminal
    from finetune.training.loop import train
    from finetune.training.run import final_step, open_run, plan_job

    root = open_run(words, world.names) if world.is_root else None
    if world.broadcast(root.finished if root else None, bool):
        if root:
            root.folder.checkpoints.publish_if_behind(final_step(root.source.recipe, root.progress))
            print(f"The run in {root.folder.path} is finished: {root.progress.step} steps.", file=sys.stderr)
        return 0
    job = plan_job(world, *((root.source.recipe, root.model, root.source) if root else (None, None, None)))
    world.watch.advice = f"To resume, on these hosts or others, launch again: finetune train {shlex.join(words)}"

    listeners: list[Callable[[Event], None]] = []
    if root:
        terminal = Terminal()
        for text in root.notes + root.folder.begin(job.recipe, job.plan):
            terminal(Note(text))
        listeners = [MetricsFile(root.folder.path), terminal]
    status = 0
    for event in train(world, job, root, stop):
        for listener in listeners:
            listener(event)
        if isinstance(event, Ended) and event.signal:
            status = 128 + event.signal
    return status
