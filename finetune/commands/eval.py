"""`finetune eval`"""

import json
import math
from argparse import Namespace
from dataclasses import asdict

from finetune.cluster.start import run_on_cluster
from finetune.cluster.world import World
from finetune.report.terminal import Terminal
from finetune.training.comparing import Compared, compare
from finetune.training.objective import Score
from finetune.training.result import open_result


def run(args: Namespace) -> int:
    return run_on_cluster(lambda world: evaluate(world, args.run, args.overrides, args.json))


def evaluate(world: World, folder: str, overrides: list[str], as_json: bool) -> None:
    result = open_result(folder, overrides) if world.is_root else None
    terminal = Terminal()
    for event in compare(world, result):
        if result and isinstance(event, Compared):
            terminal.advance("eval", "batches", event.done, event.total)
        elif result and not isinstance(event, Compared):
            terminal(event)
    if not result:
        return
    assert isinstance(event, Compared)
    table = {
        side: _figures(score, result.recipe.paired) for side, score in (("base", event.base), ("tuned", event.tuned))
    }
    if as_json:
        finite = {side: {k: v if math.isfinite(v) else None for k, v in row.items()} for side, row in table.items()}
        print(json.dumps({**finite, "target_tokens": event.base.targets}))
        return
    print(f"{'':6}" + "".join(f"{name:>12}" for name in table["base"]))
    for side, figures in table.items():
        print(f"{side:6}" + "".join(f"{value:12.4f}" for value in figures.values()))
    print(f"on {event.base.targets:,} target tokens")


def _figures(score: Score, paired: bool) -> dict[str, float]:
    figures = {"loss": score.mean, "perplexity": math.exp(min(score.entropy / score.targets, 700))}
    return figures | (asdict(score.preference) if paired else {})
