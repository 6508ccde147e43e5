"""Compare Temper with transformers and PEFT on real models: templates, training and exports.

docs/guides/public-data.md says where the data comes from.
The exit status is 1 if any comparison fails.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch_tuning import IGNORED, TRAIN_KEYS, Messages, Sample, chat_ids, labelled, logprobs, tune
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

ROOT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOLERANCE = 1e-3
TEXT = (
    "A crate holds 24 pears. Tom sells a third of them, so 24 - 8 = 16 pears are left.\n#### 16!!!"
)
SPEAKERS = {
    "human": "user",
    "gpt": "assistant",
    "observation": "tool",
    "function_call": "assistant",
}

# What was compared, and by how much the two differ.
Finding = tuple[str, float]


class Bench:
    """The command, and a folder to work in."""

    def __init__(self, program: Path, data: Path, folder: Path) -> None:
        self.program, self.data, self.folder = program, data, folder
        (folder / "chat.toml").write_text('[task]\nkind = "chat"\n', encoding="utf-8")
        self.write("text.jsonl", [{"text": TEXT}])

    def write(self, name: str, rows: list[dict[str, Any]]) -> None:
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (self.folder / name).write_text(lines, encoding="utf-8")

    def run(self, *words: str, keys: dict[str, Any] | None = None) -> str:
        flags = [f"--set={key}={json.dumps(value)}" for key, value in (keys or {}).items()]
        command = [str(self.program), *words, *flags]
        return subprocess.run(
            command, cwd=self.folder, check=True, stdout=subprocess.PIPE
        ).stdout.decode()

    def distance(self, model: PreTrainedModel, adapter: str) -> float:
        """Between the log-probabilities of `model` and Temper's with `adapter`."""
        flags = ["--model", MODEL, "--adapter", adapter, "--precision", "f32", "--json"]
        scored = json.loads(self.run("score", *flags, "--input", "text.jsonl"))
        return largest_gap(scored["logprobs"], logprobs(model, scored["token_ids"]))


def largest_gap(found: list[float], expected: list[float]) -> float:
    return max(abs(a - b) for a, b in zip(found, expected, strict=True))


def read_rows(path: Path) -> list[dict[str, Any]]:
    text = path.read_text(encoding="utf-8")
    return (
        json.loads(text)
        if path.suffix == ".json"
        else [json.loads(x) for x in text.split("\n") if x]
    )


def load(name: str | Path = MODEL) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def as_messages(row: dict[str, Any], call_marker: str) -> Messages:
    """Neither template reads `tool_calls`, so a call goes into the reply as a JSON list."""
    if "messages" in row:
        return row["messages"]
    if "instruction" in row:
        asked = "\n\n".join(part for part in (row["instruction"], row["input"]) if part.strip())
        return [{"role": "user", "content": asked}, {"role": "assistant", "content": row["output"]}]
    messages = []
    for turn in row["conversations"]:
        text = turn["value"]
        if turn["from"] == "function_call":
            text = call_marker + json.dumps([json.loads(text)], ensure_ascii=False)
        messages.append({"role": SPEAKERS[turn["from"]], "content": text})
    return messages


def templates(bench: Bench) -> Iterator[Finding]:
    files = ["chat/oasst_messages.jsonl", "chat/self_instruct_alpaca.json"]
    for name, marker in [(MODEL, ""), (GRANITE, "<|tool_call|>")]:
        # This class follows tokenizer.json, as Temper does. See docs/reference/tokens.md.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
        # Only the tokenizer is needed, so a tiny model's config stands in for the real one.
        folder = bench.folder / name.replace("/", "-")
        tokenizer.save_pretrained(folder)
        config = json.loads((ROOT / "models/llama-bias/config.json").read_text(encoding="utf-8"))
        config |= {"vocab_size": len(tokenizer), "max_position_embeddings": 1 << 20}
        config |= {"eos_token_id": tokenizer.eos_token_id}
        (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
        for file in [*files, "sharegpt_glaive/glaive_toolcall_en_demo.json"]:
            rows, path = read_rows(bench.data / file), str(bench.data / file)
            keys = {"model.source": str(folder), "task.train": path, "task.validation": path}
            flags = ["--json", f"--examples={len(rows)}", "--set=train.max_length=1000000"]
            shown = json.loads(bench.run("inspect", "chat.toml", *flags, keys=keys))["examples"]
            differing = sum(
                example["token_ids"]
                != chat_ids(
                    tokenizer,
                    as_messages(row, marker),
                    tools=json.loads(row.get("tools", "[]")) or None,
                )
                for row, example in zip(rows, shown, strict=True)
            )
            yield f"{name}: rows of the {len(rows)} in {file} with other ids", differing


def pairs_by_count(samples: list[Sample]) -> dict[int, tuple[Sample, Sample]]:
    pairs = combinations(samples, 2)
    return {sum(label != IGNORED for label in a[1] + b[1]): (a, b) for a, b in pairs}


def training(bench: Bench) -> Iterator[Finding]:
    tokenizer = PreTrainedTokenizerFast.from_pretrained(MODEL)
    rows = read_rows(bench.data / "chat/self_instruct_alpaca.json")
    short = [as_messages(row, "") for row in rows if len(json.dumps(row)) < 400]
    # A step logs its number of trained tokens. The rows are chosen so that this tells its two.
    talks: list[Messages] = []
    samples: list[Sample] = []
    for messages in short:
        more = [*samples, labelled(tokenizer, messages, [tokenizer.eos_token_id])]
        if len(talks) < 6 and len(pairs_by_count(more)) == math.comb(len(more), 2):
            talks, samples = [*talks, messages], more
    bench.write("rows.jsonl", [{"messages": messages} for messages in talks])
    by_count = pairs_by_count(samples)

    torch.manual_seed(0)
    lora = get_peft_model(load(), LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    lora.save_pretrained(bench.folder / "start")
    keys = {f"train.{key}": value for key, value in TRAIN_KEYS.items()}
    keys |= {"task.train": "rows.jsonl", "task.validation": "rows.jsonl", "model.precision": "f32"}
    keys |= {"train.batch_size": 2, "train.generate_rows": 0, "train.micro_batch_tokens": 100}
    for kind, model, rate in [("lora", lora, 5e-4), ("full", load(), 5e-5), ("svf", None, 0.05)]:
        own = {
            "adapter.kind": kind,
            "train.learning_rate": rate,
            "adapter.start": "start" * (kind == "lora"),
        }
        bench.run("train", "chat.toml", "--out", kind, keys=keys | own)
        if model is not None:
            steps = [
                line
                for line in read_rows(bench.folder / kind / "metrics.jsonl")
                if "tokens" in line
            ]
            expected = tune(model, [by_count[step["tokens"]] for step in steps], rate)
            gap = largest_gap([step["loss"] for step in steps], expected)
            yield (
                f"{kind}: {len(steps)} losses, from {expected[0]:.2f} to {expected[-1]:.2f}",
                gap,
            )
        yield from exports(bench, kind)

    lora.save_pretrained(bench.folder / "saved")
    yield "a LoRA that PEFT saved: log-probabilities", bench.distance(lora, "saved")


def exports(bench: Bench, run: str) -> Iterator[Finding]:
    for form in ["merged"] if run == "full" else ["merged", "peft"]:
        out = bench.folder / f"{run}-{form}"
        bench.run("export", "--model", MODEL, "--adapter", run, "--format", form, "--out", str(out))
        model = load(out) if form == "merged" else PeftModel.from_pretrained(load(), out)
        yield f"{run} exported as {form}: log-probabilities", bench.distance(model, run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--temper", type=Path, default=ROOT / "target/release/temper")
    parser.add_argument("--data", type=Path, default=ROOT / "data")
    arguments = parser.parse_args()
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(arguments.temper.resolve(), arguments.data.resolve(), Path(folder))
        for check in (templates, training):
            for what, gap in check(bench):
                print(f"{'ok' if gap <= TOLERANCE else 'FAILED':6} {gap:8.2g}  {what}", flush=True)
                passed &= gap <= TOLERANCE
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
