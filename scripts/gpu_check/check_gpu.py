"""Check that Temper computes correctly on this machine's GPU, and time it beside PyTorch.

It goes on after any failure, and writes one report. Its status is 1 if any check has failed.
"""

import argparse
import importlib.util
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import training_runs
from commands import Outcome, run
from training_runs import Curves, TrainingRun

from report import Report

HERE = Path(__file__).resolve().parent
EXPECTED = HERE / "expected_on_cpu.json"
PARTS = ["doctor", "training", "bench"]
# The shapes that matter most come first, in case the time runs out.
SHAPES = ["qwen3-0.6b", "llama3-8b", "smollm2-135m"]
# Temper's share of a shape's time. It must compile and tune its kernels, and PyTorch need not.
TEMPER_SHARE = 0.75


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="run only this part")
    parser.add_argument(
        "--shape",
        choices=[*SHAPES, "tiny"],
        action="append",
        help="time this shape (default: the three real ones, or `tiny` on a software renderer)",
    )
    parser.add_argument("--seconds", type=float, default=570, help="the time limit (default: 570)")
    parser.add_argument("--device", type=int, default=0, help="the GPU's number (default: 0)")
    parser.add_argument(
        "--report", type=Path, default=Path("gpu-report.md"), help="(default: gpu-report.md)"
    )
    parser.add_argument("--temper", type=Path, default=HERE / "temper", help="the program to check")
    parser.add_argument("--models", type=Path, default=HERE / "models", help="the tiny models")
    parser.add_argument(
        "--record", action="store_true", help="store what a build for the CPU logs, and do no more"
    )
    arguments = parser.parse_args()
    if not arguments.report.parent.is_dir() or arguments.report.is_dir():
        parser.error(f"--report must name a file in a folder that exists, not {arguments.report}")
    if not (arguments.models / "llama").is_dir():
        parser.error(f"{arguments.models} has no tiny models; run this from an unpacked bundle")
    return arguments


def check_doctor(temper: list[object], deadline: float, report: Report) -> dict[str, Any]:
    """Return what `temper doctor` says of the machine, or nothing if it fails."""
    report.add_heading("Kernels and tiny models against the CPU")
    outcome = run([*temper, "doctor", "--kernels", "--json"], deadline)
    report.check_outcome("doctor", outcome)
    if outcome.problem:
        return {}
    [doctor] = outcome.json_lines()
    report.add(f"The backend is {doctor['backend']}. Its devices: {', '.join(doctor['devices'])}.")
    rows = [[c["name"], f"{c['error']:.1e}", f"{c['tolerance']:.0e}"] for c in doctor["checks"]]
    report.add_table(["Check", "Relative error", "Tolerance"], rows)
    return doctor


def train_all(
    temper: list[object], models: Path, deadline: float
) -> list[tuple[TrainingRun, Outcome, Curves]]:
    with tempfile.TemporaryDirectory() as folder:
        runs = training_runs.write_inputs(Path(folder), models.resolve())

        def train(training: TrainingRun) -> tuple[TrainingRun, Outcome, Curves]:
            out = Path(folder) / training.name
            return training, *training_runs.train(temper, training, out, deadline)

        # A run spends most of its time compiling kernels, on one core.
        with ThreadPoolExecutor(max_workers=min(os.cpu_count() or 1, 4)) as pool:
            return list(pool.map(train, runs))


def check_training(temper: list[object], models: Path, deadline: float, report: Report) -> None:
    report.add_heading("Three steps of each method against stored values from the CPU")
    expected = json.loads(EXPECTED.read_text(encoding="utf-8"))
    rows = []
    for training, outcome, curves in train_all(temper, models, deadline):
        report.check_outcome(training.name, outcome)
        error = training_runs.relative_error(curves, expected[training.name])
        if error > training.tolerance and not outcome.problem:
            details = f"found:  {curves}\nstored: {expected[training.name]}"
            report.add_failure(training.name, "it logged other values than the CPU", details)
        rows.append([training.name, f"{error:.1e}", f"{training.tolerance:.0e}"])
    report.add_table(["Run", "Relative error", "Tolerance"], rows)


def record(temper: list[object], models: Path, deadline: float) -> None:
    if " on cpu" not in run([*temper, "--version"], deadline).stdout:
        raise SystemExit("error: --record needs --temper to be a build for the CPU")
    # Some CPU kernels round their activations to bf16, and these do not.
    os.environ["TEMPER_ISA"] = "portable"
    lines = []
    for training, outcome, curves in train_all(temper, models, deadline):
        if outcome.problem:
            raise SystemExit(f"error: {training.name}: {outcome.problem}\n{outcome.stderr}")
        rounded = {name: [float(f"{value:.6g}") for value in curves[name]] for name in curves}
        lines.append(f"  {json.dumps(training.name)}: {json.dumps(rounded)}")
    EXPECTED.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def time_shape(
    temper: list[object], shape: str, device: int, deadline: float, report: Report
) -> None:
    report.add_heading(f"Speed in the shape {shape}")
    started = time.monotonic()
    # The workloads that have targets come first.
    workloads = ["lora-step", "generate-32", "svf-step", "cem-generation", "generate-1"]
    own_deadline = started + TEMPER_SHARE * (deadline - started)
    own = run([*temper, "bench", *workloads, "--shape", shape, "--json"], own_deadline)
    report.check_outcome(f"bench {shape}", own)

    peer_seconds = {}
    if importlib.util.find_spec("torch"):
        config = HERE / "shapes" / f"{shape}.json"
        peer = run(
            [sys.executable, HERE / "plain_pytorch.py", config, device, *workloads], deadline
        )
        report.check_outcome(f"PyTorch {shape}", peer)
        peer_seconds = {line["workload"]: line["seconds"] for line in peer.json_lines()}
        for line in peer.json_lines()[:1]:
            report.add(f"The peer is {line['peer']}.")
    else:
        report.add(f"PyTorch was not timed, because {sys.executable} does not have it.")

    own_results = {line["workload"]: line for line in own.json_lines()}
    rows = []
    for workload in workloads:
        result = own_results.get(workload, {})
        figures = {
            "Temper s": result.get("seconds"),
            "PyTorch s": peer_seconds.get(workload),
            "Lead": None,
            "Tokens/s": result.get("tokens_per_second"),
            "Launches": result.get("launches"),
            "Read-backs": result.get("readbacks"),
        }
        if result and workload in peer_seconds:
            figures["Lead"] = peer_seconds[workload] / result["seconds"]
        for column in ("Peak", "Planned", "Reserved"):
            num_bytes = result.get(f"{column.lower()}_device_bytes")
            figures[f"{column} GB"] = None if num_bytes is None else num_bytes / 1e9
        rows.append([workload, *map(format_figure, figures.values())])
    report.add_table(["Workload", *figures], rows)


def format_figure(figure: float | None) -> str:
    if figure is None:
        return ""
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def main() -> None:
    arguments = parse_arguments()
    deadline = time.monotonic() + arguments.seconds
    temper: list[object] = [arguments.temper.resolve(), "--device", arguments.device]
    if arguments.record:
        record(temper, arguments.models, deadline)
        return

    report = Report(arguments.report)
    card = run(
        ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"],
        deadline,
    )
    if not card.problem:
        report.add(f"NVIDIA's driver lists: {'; '.join(card.stdout.splitlines())}.")

    def share_of_time_left(share: float) -> float:
        return time.monotonic() + share * (deadline - time.monotonic())

    # A part that hangs leaves time for those after it.
    parts = arguments.only or PARTS
    doctor = {}
    if "doctor" in parts:
        doctor = check_doctor(temper, share_of_time_left(0.4 if len(parts) > 1 else 1), report)
    is_software = doctor and doctor["devices"][arguments.device] == "software renderer"
    if "training" in parts:
        share = 1 if "bench" not in parts else 0.8 if is_software else 0.4
        check_training(temper, arguments.models, share_of_time_left(share), report)
    if "bench" in parts:
        shapes = arguments.shape or (["tiny"] if is_software else SHAPES)
        for index, shape in enumerate(shapes):
            share = 1 if index == len(shapes) - 1 else 0.6
            time_shape(temper, shape, arguments.device, share_of_time_left(share), report)
    report.finish()
    sys.exit(1 if report.failures else 0)


if __name__ == "__main__":
    main()
