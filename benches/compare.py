"""Time Temper and PyTorch in turn on the same inputs, and print a Markdown table.

Run it on an otherwise idle machine. Times vary between runs and processors, so trust the ratios.
"""

import argparse
import json
import platform
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
import tomllib
from importlib.metadata import version
from pathlib import Path

import torch
from pytorch_peer import MODEL, PROMPT_TOKENS, WORKLOADS, load_tokenizer, prompt_count, read_rows

ROOT = Path(__file__).resolve().parent.parent

# Both take WORKLOAD INPUT, and end their output with the line {"seconds": [...]}.
TEMPER = ["cargo", "bench", "--quiet", "--bench", "workloads", "--"]
PEER = [sys.executable, str(ROOT / "benches" / "pytorch_peer.py")]

SVF_CONFIG = """\
seed = 0

[model]
source = {model}
precision = "auto"

[task]
kind = "choice"
train = {train}
validation = {validation}
test = {test}
input = "text"
target = "label"
system = "Name the topic: banking, cards, food, home, car, travel, utility, work, chat, settings."

[adapter]
kind = "svf"

[method]
kind = "reinforce"
samples = 8

[train]
steps = 90
batch_size = 16
learning_rate = 0.02
max_length = 1024
eval_every = 30
checkpoint_every = 30
"""
SPLITS = ("train", "validation", "test")


def svf_config(topics: Path) -> str:
    strings = {"model": MODEL} | {split: str(topics / f"{split}.jsonl") for split in SPLITS}
    # TOML accepts JSON's string escapes.
    quoted = {key: json.dumps(text, ensure_ascii=False) for key, text in strings.items()}
    return SVF_CONFIG.format_map(quoted)


def generation_prompts(topics: Path, count: int) -> list[str]:
    """Training texts joined and cut to the prompt length, no two with the same first token."""
    tokenizer = load_tokenizer(MODEL)
    texts = [row["text"] for row in read_rows(topics / "train.jsonl")]
    rng = random.Random(0)
    prompts: dict[int, str] = {}
    for opening in texts:
        joined = ". ".join([opening, *rng.choices(texts, k=PROMPT_TOKENS)])
        ids = tokenizer.encode(joined)[:PROMPT_TOKENS]
        prompt = tokenizer.decode(ids)
        # A cut inside a word or a character can change how the text is tokenised.
        if tokenizer.encode(prompt) == ids:
            prompts.setdefault(ids[0], prompt)
        if len(prompts) == count:
            return list(prompts.values())
    raise SystemExit(f"{topics} has fewer than {count} training texts that start differently")


def write_input(workload: str, topics: Path, folder: Path) -> Path:
    if workload == "svf-step":
        path, content = folder / f"{workload}.toml", svf_config(topics)
    else:
        prompts = generation_prompts(topics, prompt_count(workload))
        path = folder / f"{workload}.jsonl"
        content = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
    path.write_text(content, encoding="utf-8")
    return path


def output_of(command: list[str]) -> str:
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode != 0:
        raise SystemExit(f"`{shlex.join(command)}` exited with status {result.returncode}")
    return result.stdout.strip()


def measure(program: list[str], workload: str, input_path: Path) -> list[float]:
    last_line = output_of([*program, workload, str(input_path)]).splitlines()[-1]
    return json.loads(last_line)["seconds"]


def summary(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"


def table_row(workload: str, input_path: Path, rounds: int) -> str:
    """Alternate the two sides, so that a slow spell of the machine falls on both."""
    temper: list[float] = []
    peer: list[float] = []
    for number in range(1, rounds + 1):
        print(f"{workload}: round {number} of {rounds}", file=sys.stderr)
        temper += measure(TEMPER, workload, input_path)
        peer += measure(PEER, workload, input_path)
    ratio = statistics.median(peer) / statistics.median(temper)
    return f"| `{workload}` | {summary(temper)} | {summary(peer)} | {ratio:.2f} |"


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text(encoding="utf-8").splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def setting() -> str:
    """The processor and the versions that the figures belong to."""
    manifest = tomllib.loads((ROOT / "Cargo.toml").read_text(encoding="utf-8"))
    rustc = output_of(["rustc", "--version"]).split()[1]
    return (
        f"{processor()}. Temper {manifest['package']['version']} with Rust {rustc}; "
        f"PyTorch {version('torch')} (threads: {torch.get_num_threads()}) "
        f"with transformers {version('transformers')}."
    )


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
        required=True,
        metavar="DIR",
        help="the folder that `scripts/prepare_data.py topics` wrote",
    )
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side (default: 3)")
    arguments = parser.parse_args()

    for workload in arguments.workloads:
        if workload not in WORKLOADS:
            parser.error(f"unknown workload {workload}; choose from {', '.join(WORKLOADS)}")
    for split in SPLITS:
        if not (arguments.topics / f"{split}.jsonl").is_file():
            parser.error(f"{arguments.topics} has no {split}.jsonl")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for workload in arguments.workloads:
            input_path = write_input(workload, arguments.topics.resolve(), Path(folder))
            rows.append(table_row(workload, input_path, arguments.rounds))

    print("| Workload | Temper | PyTorch bf16 | PyTorch / Temper |")
    print("|---|---|---|---|")
    print("\n".join(rows))
    print(f"\nSeconds, as median (range). {setting()}")


if __name__ == "__main__":
    main()
