"""Time Temper and its peers in turn on the same inputs, and print Markdown tables.

Run it on an otherwise idle machine. Times vary between runs and processors, so trust the ratios.
"""

import argparse
import json
import os
import platform
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from inputs import MODEL, NEW_TOKENS, PROMPT_TOKENS, ROOT, WORKLOADS, built, run, write_input

PYTORCH = [sys.executable, "-B", str(ROOT / "benches" / "pytorch_peer.py")]
HELD_TO_AVX2 = {
    "TEMPER_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
WITHOUT_BF16 = {"TEMPER_ISA": "avx512vnni", "ONEDNN_MAX_CPU_ISA": "AVX512_CORE_VNNI"}
FLOAT_PEERS = ("PyTorch bf16", "PyTorch f32", "llama.cpp bf16")
# Each row of the table that gives a ratio: one of Temper's sides, and those that it is set against.
RATIOS = {
    "bf16 over the fastest float peer": ("Temper bf16", FLOAT_PEERS),
    "int8 over the fastest peer": ("Temper int8", (*FLOAT_PEERS, "llama.cpp q8_0")),
    "int8 over Temper's bf16": ("Temper int8", ("Temper bf16",)),
    "int4 over llama.cpp's q4_0": ("Temper int4", ("llama.cpp q4_0",)),
}


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    gigabytes: float = 0.0

    def __str__(self) -> str:
        if len(self.seconds) < 2:
            return "".join(f"{each:.3g}" for each in self.seconds)
        return f"{self.median():.3g} ({min(self.seconds):.3g} to {max(self.seconds):.3g})"

    def median(self) -> float:
        return statistics.median(self.seconds)


def timed(*command: object) -> Timing:
    outcome = run(*command)
    return Timing(json.loads(outcome.output.splitlines()[-1])["seconds"], outcome.gigabytes)


def write_gguf(source: Path, model: Path) -> None:
    """Convert the model with llama.cpp's own tools, to the type that the file is named after."""
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    converted = model.with_stem("converted")
    converter = source / "convert_hf_to_gguf.py"
    run(sys.executable, converter, folder, "--outtype", "bf16", "--outfile", converted)
    run(source / "build/bin/llama-quantize", converted, model, model.stem)


def llama_cpp(source: Path, model: Path, prompts: int, repeats: int) -> Timing:
    """Its own benchmark of the same lengths, on random tokens. The first batch warms up."""
    if not model.exists():
        write_gguf(source, model)
    batches = ",".join([str(prompts)] * (repeats + 1))
    flags = [
        "-npp",
        PROMPT_TOKENS,
        "-ntg",
        NEW_TOKENS,
        "-npl",
        batches,
        "-c",
        4096,
        "-t",
        torch.get_num_threads(),
    ]
    outcome = run(
        source / "build/bin/llama-batched-bench", "-m", model, *flags, "--output-format", "jsonl"
    )
    lines = [json.loads(line) for line in outcome.output.splitlines() if line.startswith("{")]
    return Timing([line["t"] for line in lines[1:]], outcome.gigabytes)


def contenders(
    workload: str, arguments: argparse.Namespace, temper: Path, folder: Path
) -> dict[str, Callable[[], Timing]]:
    file, repeats = write_input(workload, arguments.topics.resolve(), folder), arguments.repeats
    found: dict[str, Callable[[], Timing]] = {
        "Temper bf16": partial(timed, temper, file, "bf16", repeats),
        "PyTorch bf16": partial(timed, *PYTORCH, file, "bf16", repeats),
        "PyTorch f32": partial(timed, *PYTORCH, file, "f32", repeats),
    }
    if workload == "lora-step":
        found["Temper bf16, recomputing"] = partial(
            timed, temper, file, "bf16", 1, "train.recompute=true"
        )
    if workload != "esft-step":
        found["Temper int8"] = partial(timed, temper, file, "int8", repeats)
    if workload.startswith("generate-"):
        found["Temper int4"] = partial(timed, temper, file, "int4", repeats)
        prompts = int(workload.removeprefix("generate-"))
        for precision in ("bf16", "q8_0", "q4_0") if arguments.llama_cpp else ():
            model = folder / f"{precision}.gguf"
            found[f"llama.cpp {precision}"] = partial(
                llama_cpp, arguments.llama_cpp.resolve(), model, prompts, repeats
            )
    return {name: side for name, side in found.items() if name not in arguments.skip}


def measure(
    workload: str, sides: dict[str, Callable[[], Timing]], rounds: int
) -> dict[str, Timing]:
    """Alternate the sides, so that a slow spell of the machine falls on all."""
    totals: dict[str, Timing] = defaultdict(Timing)
    for _ in range(rounds):
        for name, side in sides.items():
            timing = side()
            print(f"{workload}, {name}: {timing} s, {timing.gigabytes:.2f} GB", file=sys.stderr)
            totals[name].seconds += timing.seconds
            totals[name].gigabytes = max(totals[name].gigabytes, timing.gigabytes)
    return totals


def speed_up(timings: dict[str, Timing], side: str, others: tuple[str, ...]) -> str:
    """How much faster `side` is than the fastest of `others`, if both were timed."""
    medians = [timings[name].median() for name in others if name in timings]
    return f"{min(medians) / timings[side].median():.2f}" if medians and side in timings else ""


def print_tables(results: dict[str, dict[str, Timing]]) -> None:
    names = sorted(
        {name for timings in results.values() for name in timings},
        key=lambda name: ("Temper" not in name, name),
    )
    rows = [["Seconds", *(f"`{workload}`" for workload in results)], ["---"] * (1 + len(results))]
    rows += [
        [name, *(str(timings.get(name, "")) for timings in results.values())] for name in names
    ]
    for label, (side, others) in RATIOS.items():
        rows.append([label, *(speed_up(timings, side, others) for timings in results.values())])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    peaks = results.get("lora-step", {}).items()
    print(
        "".join(
            f"\nPeak memory of `lora-step`, {name}: {timing.gigabytes:.2f} GB"
            for name, timing in peaks
        )
    )


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text(encoding="utf-8").splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def setting() -> str:
    """The processor and the versions that the figures belong to."""
    temper = run(built("--bin", "temper"), "--version").output
    peers = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft"))
    rustc = run("rustc", "--version").output
    return f"{processor()}, {torch.get_num_threads()} threads; {temper}; {rustc}; {peers}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=WORKLOADS,
        metavar="WORKLOAD",
        help=f"any of {', '.join(WORKLOADS)} (default: all)",
    )
    parser.add_argument(
        "--topics",
        type=Path,
        default=ROOT / "data/topics",
        metavar="DIR",
        help="the folder that `scripts/prepare_data.py topics` wrote",
    )
    parser.add_argument(
        "--llama-cpp",
        type=Path,
        metavar="DIR",
        help="its source, built for this machine in DIR/build",
    )
    parser.add_argument("--avx2", action="store_true", help="hold Temper and PyTorch to AVX2")
    parser.add_argument(
        "--no-bf16", action="store_true", help="hold them to AVX-512 with VNNI, but without bf16"
    )
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="SIDE",
        help="leave out a side, such as 'PyTorch bf16'",
    )
    parser.add_argument("--rounds", type=int, default=2, help="runs of each side (default: 2)")
    parser.add_argument("--repeats", type=int, default=3, help="timings in a run (default: 3)")
    arguments = parser.parse_args()

    for workload in arguments.workloads:
        if workload not in WORKLOADS:
            parser.error(f"unknown workload {workload}; choose from {', '.join(WORKLOADS)}")
    if not (arguments.topics / "train.jsonl").is_file():
        parser.error(f"{arguments.topics} has no train.jsonl")
    if min(arguments.rounds, arguments.repeats) < 1:
        parser.error("--rounds and --repeats must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    os.environ.update(WITHOUT_BF16 if arguments.no_bf16 else {})
    os.environ.update(HELD_TO_AVX2 if arguments.avx2 else {})
    temper, results = built("--bench", "workloads"), {}
    with tempfile.TemporaryDirectory() as folder:
        for workload in arguments.workloads:
            sides = contenders(workload, arguments, temper, Path(folder))
            results[workload] = measure(workload, sides, arguments.rounds)
    print_tables(results)
    print(f"\nMedian (range). {setting()}.")


if __name__ == "__main__":
    main()
