"""Time a training step of column physics in Temper and in PyTorch, in turn.

The batch is 200 windows of 20 states on 34 levels. Run it on an otherwise idle machine.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from inputs import ROOT, built, run

sys.path.insert(0, str(ROOT / "scripts"))
from torch_physics import Options, Physics, Windows

ROUNDS, STEPS = 5, 40
SAME_WORK_AS_PYTORCH = ["train.init=zeros", "train.window_growth_steps=0"]


def pytorch(data: Windows) -> list[float]:
    physics = Physics(data, Options())
    for parameter in physics.layers[1:].parameters():
        parameter.data.zero_()
    optimiser = torch.optim.Adam(physics.layers.parameters(), lr=0.01)
    seconds = []
    for _ in range(STEPS + 1):
        started, rows = time.perf_counter(), torch.randperm(len(data.states))[:200]
        parts = (data.states[rows], data.advection[rows], data.surface[rows])
        optimiser.zero_grad()
        physics.loss(Windows(*parts, data.mass, data.days), "mad").backward()
        torch.nn.utils.clip_grad_norm_(physics.layers.parameters(), 1.0)
        optimiser.step()
        seconds.append(time.perf_counter() - started)
    return seconds[1:]


def main() -> None:
    temper, workloads = built("--bin", "temper"), built("--bench", "workloads")
    seconds: dict[str, list[float]] = {"Temper": [], "PyTorch": []}
    with tempfile.TemporaryDirectory() as folder:
        run(temper, "physics", "prepare", "synthetic", "--out", folder)
        data = Windows.load(Path(folder) / "train.npz", torch.float32)
        for _ in range(ROUNDS):
            config = ROOT / "configs" / "physics.toml"
            keys = [f"data.train={folder}", *SAME_WORK_AS_PYTORCH]
            output = run(workloads, config, "physics", STEPS, *keys).output
            seconds["Temper"] += json.loads(output)["seconds"]
            seconds["PyTorch"] += pytorch(data)
    for name, values in seconds.items():
        print(f"{name}: {1000 * statistics.median(values):.1f} ms")


if __name__ == "__main__":
    main()
