"""The inputs of the workloads, made from the topics data, and the way that programs are run."""

import json
import os
import random
import shlex
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, PreTrainedTokenizerFast

ROOT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPARSE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DENSE_WORKLOADS = ("svf-step", "cem-generation", "lora-step", "generate-32", "generate-1")
WORKLOADS = (*DENSE_WORKLOADS, "moe-generate", "esft-step")
PROMPT_TOKENS = 64
NEW_TOKENS = 64
ROW_TOKENS = 256
TOPICS = "Name the topic: banking, cards, food, home, car, travel, utility, work, chat, settings."

Config = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Outcome:
    """What a program printed, how long it ran, and its peak resident set."""

    output: str
    seconds: float
    gigabytes: float


def run(*words: object) -> Outcome:
    command, started = [str(word) for word in words], time.perf_counter()
    # A child's peak starts from its parent's size, so the small `time` stands between the two.
    wrapped = ["/usr/bin/time", "--format=%M", "--output=/dev/stdout", "--append", *command]
    result = subprocess.run(wrapped, cwd=ROOT, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise SystemExit(f"`{shlex.join(command)}` failed:\n{result.stderr}")
    output, _, kibibytes = result.stdout.rstrip().rpartition("\n")
    return Outcome(output, time.perf_counter() - started, int(kibibytes) * 1024 / 1e9)


def built(*target: str) -> Path:
    """The optimised executable of one Cargo target, with the features in BENCH_FEATURES."""
    flags = ["--release", "--message-format=json", "--features", os.getenv("BENCH_FEATURES", "")]
    messages = run("cargo", "build", *flags, *target).output
    artefacts = (json.loads(line) for line in messages.splitlines())
    return next(
        Path(a["executable"])
        for a in artefacts
        if a.get("executable") and a["target"]["name"] == target[-1]
    )


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def write_rows(path: Path, rows: list[dict[str, Any]]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def write_config(path: Path, config: Config) -> Path:
    # TOML accepts JSON's numbers, lists and string escapes.
    keys = (
        (f"{section}.{key}", value) for section in config for key, value in config[section].items()
    )
    path.write_text(
        "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys), encoding="utf-8"
    )
    return path


def load_tokenizer(model: str = MODEL) -> PreTrainedTokenizerFast:
    """Follow tokenizer.json as Temper does; AutoTokenizer may replace its pre-tokenizer."""
    return PreTrainedTokenizerFast.from_pretrained(model)


def texts(topics: Path, count: int, tokens: int, model: str = MODEL) -> list[str]:
    """Training texts joined and cut to this many tokens, no two with the same first token."""
    tokenizer, rng = load_tokenizer(model), random.Random(0)
    pool = [row["text"] for row in read_rows(topics / "train.jsonl")]
    found: dict[int, str] = {}
    for opening in pool:
        ids = tokenizer.encode(". ".join([opening, *rng.choices(pool, k=tokens // 3)]))[:tokens]
        text = tokenizer.decode(ids)
        # A cut inside a word or a character can change how the text is tokenised.
        if len(ids) == tokens and tokenizer.encode(text.strip()) == ids:
            found.setdefault(ids[0], text)
        if len(found) == count:
            return list(found.values())
    raise SystemExit(f"{topics} has fewer than {count} training texts that start differently")


def svf_step(topics: Path, folder: Path) -> Config:
    labelled = read_rows(topics / "validation.jsonl")[:4]
    files = {
        "train": str(topics / "train.jsonl"),
        "validation": write_rows(folder / "few.jsonl", labelled),
    }
    return {
        "task": {"kind": "choice", "system": TOPICS, **files},
        "adapter": {"kind": "svf"},
        "method": {"kind": "reinforce", "samples": 8},
        "train": {"batch_size": 16, "learning_rate": 0.02},
    }


def lora_step(
    topics: Path, folder: Path, rows: int = 8, tokens: int = ROW_TOKENS, model: str = MODEL
) -> Config:
    # Each row's last token is the end token.
    train = write_rows(
        folder / f"{rows}x{tokens}.jsonl",
        [{"text": text} for text in texts(topics, rows, tokens - 1, model)],
    )
    return {
        "task": {
            "kind": "text",
            "train": train,
            "validation": write_rows(folder / "word.jsonl", [{"text": "a"}]),
        },
        "adapter": {"kind": "lora", "rank": 8, "targets": "all-linear"},
        "train": {
            "batch_size": rows,
            "max_length": tokens,
            "learning_rate": 1e-4,
            "weight_decay": 0.01,
        },
    }


def esft_step(topics: Path, folder: Path) -> Config:
    layers = range(AutoConfig.from_pretrained(SPARSE_MODEL).num_hidden_layers)
    selection = {"experts": {str(layer): [0, 1, 2, 3] for layer in layers}}
    return lora_step(topics, folder, rows=4, model=SPARSE_MODEL) | {
        "model": {"source": SPARSE_MODEL},
        "adapter": {"kind": "experts", "selection": write_rows(folder / "cfg.json", [selection])},
    }


def random_expert(folder: Path) -> str:
    """An expert on all MLP matrices. Its values do not change the work."""
    shape = AutoConfig.from_pretrained(MODEL)
    parts = ("gate_proj", "up_proj", "down_proj")
    names = (
        f"model.layers.{layer}.mlp.{part}"
        for layer in range(shape.num_hidden_layers)
        for part in parts
    )
    folder.mkdir(exist_ok=True)
    save_file(
        {name: 0.2 * torch.randn(shape.hidden_size) for name in names},
        folder / "adapter.safetensors",
    )
    manifest = {"format_version": 1, "kind": "svf", "base_model": {"source": MODEL}, "usage": {}}
    (folder / "adapter.json").write_text(json.dumps(manifest), encoding="utf-8")
    return str(folder)


def cem_generation(topics: Path, folder: Path) -> Config:
    torch.manual_seed(0)
    rows = [{"text": text, "label": "none"} for text in texts(topics, 10, PROMPT_TOKENS)]
    files = {
        "train": write_rows(folder / "ten.jsonl", rows),
        "validation": write_rows(folder / "one.jsonl", rows[:1]),
    }
    (folder / "bare.jinja").write_text("{{ messages[0].content }}", encoding="utf-8")
    return {
        "model": {"template": str(folder / "bare.jinja")},
        "task": {"kind": "exact", "min_new_tokens": 16, "max_new_tokens": 16, **files},
        "adapter": {"kind": "mix", "experts": [random_expert(folder / name) for name in "abc"]},
        "method": {"kind": "cem", "population": 32, "tie_break": False},
        "train": {"batch_size": 10},
    }


def write_input(workload: str, topics: Path, folder: Path) -> Path:
    """A Temper config, or prompts that each name the model and the tokens to generate."""
    if "generate" in workload:
        model, count, new_tokens = {
            "generate-1": (MODEL, 1, NEW_TOKENS),
            "generate-32": (MODEL, 32, NEW_TOKENS),
            "moe-generate": (SPARSE_MODEL, 16, 32),
        }[workload]
        prompts = texts(topics, count, PROMPT_TOKENS, model)
        rows = [{"prompt": text, "model": model, "new_tokens": new_tokens} for text in prompts]
        return Path(write_rows(folder / f"{workload}.jsonl", rows))
    makers: dict[str, Callable[[Path, Path], Config]] = {
        "svf-step": svf_step,
        "lora-step": lora_step,
        "cem-generation": cem_generation,
        "esft-step": esft_step,
    }
    return write_config(folder / f"{workload}.toml", makers[workload](topics, folder))
