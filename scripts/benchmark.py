#!/usr/bin/env python3
"""Times finetune against its peers, interleaved in one run. Run nothing else meanwhile; see docs/performance.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.workloads import WORKLOADS, write_sample

from finetune.model.files import describe_model

SIDES = Path(__file__).parent / "benchmarks/sides.py"


def measure(side: str, task: dict) -> dict | None:
    """In a fresh process with cold caches, on one core where the system can pin it. None if it ran out of memory."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "task.json").write_text(json.dumps({**task, "scratch": scratch}))
        pin = ["taskset", "-c", str(max(os.sched_getaffinity(0)))] if sys.platform == "linux" else []
        done = subprocess.run(
            [*pin, sys.executable, SIDES, side, f"{scratch}/task.json"],
            env={**os.environ, "FINETUNE_CACHE": scratch, "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=3600,
        )
    if done.returncode > 0:
        sys.exit(f"{side} failed:\n{done.stderr}")
    return None if done.returncode else json.loads(done.stdout)


def compare(name: str, task: dict, sides: list[str], rounds: int, flops: float) -> dict[str, float]:
    """Prints a line for each side, and returns how many times as fast finetune is."""
    runs = [{side: measure(side, task) for side in sides} for _ in range(rounds)]
    runs.append({"finetune": measure("finetune", task)})  # so ours bracket the peers, should the machine's speed drift
    tokens = sum(len(tokens) for tokens, _ in task["examples"]) * task["epochs"]
    ours, ratios = runs[0]["finetune"], {}

    def seconds(side: str, first_step: int = 0) -> float:
        return median(sum(run[side]["steps"][first_step:]) for run in runs if side in run)

    print(f"{name}: {tokens} real tokens")
    for side in sides:
        if not all(run[side] for run in runs[:-1]):
            print(f"  {side:14} was killed, as when memory runs out")
            continue
        result, ratios[side] = runs[0][side], seconds(side) / seconds("finetune")
        parts = [f"{tokens / seconds(side):.0f} tokens/s"]
        if side != "finetune":
            parts.append(f"we are {ratios[side]:.2f}x")
            if task["epochs"] > 1:
                parts.append(f"{seconds(side, task['steps']) / seconds('finetune', task['steps']):.2f}x from epoch 2")
        if "memory" in result:
            parts.append(
                f"{result['memory'] / 2**20:.0f} MB above the weights (ours {ours['memory'] / result['memory']:.0%})"
            )
            parts.append(f"{result['work'] / ours['work']:.2f}x our matmul work")
            parts.append(f"{result['work'] / seconds(side) / flops:.0%} of the matmul rate")
        print(f"  {side:14} {', '.join(parts)}", flush=True)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the public data sets")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[:7])
    parser.add_argument(
        "--peers", nargs="*", choices=["mlx-lm", "mlx-lm-sorted", "peft", "finetune-4bit"], default=["mlx-lm"]
    )
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    files = describe_model(args.model)
    files.fetch(files.shards())
    flops = measure("matmul", {})["flops"]
    print(f"{args.model}; float32 matmul rate {flops / 1e9:.0f} GFLOP/s")
    ratios = []
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["FINETUNE_CACHE"] = folder
            examples = write_sample(WORKLOADS[name], args.data, files.folder, Path(folder))
            task = {**asdict(WORKLOADS[name]), "model": str(files.folder), "folder": folder, "examples": examples}
            ratios.append(compare(name, task, ["finetune", *args.peers], args.rounds, flops))
    for peer in args.peers:
        if found := [ratio[peer] for ratio in ratios if peer in ratio]:
            print(f"geometric mean against {peer}: {geometric_mean(found):.2f}x")


if __name__ == "__main__":
    main()
