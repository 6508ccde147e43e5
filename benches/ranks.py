"""Time training steps on one and on two ranks of one thread each, in turn.

It needs Open MPI, two idle cores and the topics data.
"""

import os
import re
import statistics
import subprocess
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from inputs import ROOT, built, write_input

# The steps that are timed in a run, and the runs on each side.
PLAN = {"svf-step": (5, 2), "cem-generation": (1, 1)}


def step_seconds(temper: Path, config: Path, ranks: int, steps: int) -> list[float]:
    """From the validation before the first step to the line of each step."""
    with tempfile.TemporaryDirectory() as out:
        command = ["mpirun", "-n", ranks, temper, "train", config, "--threads", 1, "--out", out]
        command += ["--set", f"train.steps={steps}"]
        with subprocess.Popen(
            [str(word) for word in command],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        ) as job:
            lines = (line for line in job.stderr or [] if re.match(r"Step (0 |\d+/)", line))
            ends = [time.perf_counter() for _ in lines]
    if job.returncode != 0:
        raise SystemExit(f"{config} failed on {ranks} ranks")
    return [after - before for before, after in pairwise(ends)]


def main() -> None:
    os.environ["BENCH_FEATURES"] = "mpi"
    temper = built("--bin", "temper")
    for workload, (steps, rounds) in PLAN.items():
        seconds: dict[int, list[float]] = {1: [], 2: []}
        with tempfile.TemporaryDirectory() as folder:
            config = write_input(workload, ROOT / "data" / "topics", Path(folder))
            for ranks in [1, 2] * rounds:
                seconds[ranks] += step_seconds(temper, config, ranks, steps)
        one, two = (statistics.median(values) for values in seconds.values())
        print(f"{workload}: {one:.3g} s on one rank, {two:.3g} s on two, {one / two:.2f} times")


if __name__ == "__main__":
    main()
