"""Runs `finetune train` under mpirun, and reads back what it predicted and what it took."""

import json
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Watched:
    plan: dict
    steps: list[dict]
    resident: dict[int, int]  # each rank's peak, as the system counts it
    seconds: float

    @property
    def stages(self) -> list[dict]:
        return [stage for replica in self.plan["replicas"] for stage in replica["stages"]]

    def peak(self, rank: int) -> int:
        return max(step["peak_memory"][rank] for step in self.steps)


def watch(command: list[str], output: Path, timeout: float, **options) -> Watched:
    start, resident = time.monotonic(), {}
    with subprocess.Popen([*command, f"output={output}"], **options) as process:
        while process.poll() is None:
            if time.monotonic() - start > timeout:
                process.terminate()
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children():
                    rank = int(child.environ().get("OMPI_COMM_WORLD_RANK", 0))
                    resident[rank] = max(resident.get(rank, 0), child.memory_info().rss)
            time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"ended with status {process.returncode}: {' '.join(command)}")
    records = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    steps = [record for record in records if record["event"] == "step"]
    return Watched(json.loads((output / "plan.json").read_text()), steps, resident, time.monotonic() - start)
