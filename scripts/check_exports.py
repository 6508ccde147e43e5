"""Check that a run's exports answer in `transformers` as the run did.

Each export gets only the user's text, and is decoded greedily with no constraint. One with a
classification head runs as a pipeline. Needs a release build, PyTorch, `transformers` and PEFT.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

TEMPER = Path(__file__).resolve().parent.parent / "target" / "release" / "temper"
LOADERS = {"merged": AutoModelForCausalLM, "peft": AutoPeftModelForCausalLM}
BATCH_SIZE = 32
MAX_NEW_TOKENS = 16
LEAST_AGREEMENT = 0.97


def replies(folder: Path, kind: str, inputs: list[str]) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = LOADERS[kind].from_pretrained(folder, dtype=torch.float32)
    texts: list[str] = []
    for start in range(0, len(inputs), BATCH_SIZE):
        turns = [[{"role": "user", "content": text}] for text in inputs[start : start + BATCH_SIZE]]
        batch = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
        )
        output = model.generate(**batch, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
        new_tokens = output[:, batch["input_ids"].shape[1] :]
        texts += tokenizer.batch_decode(new_tokens, skip_special_tokens=True)
    return [text.strip() for text in texts]


def labels(folder: Path, inputs: list[str]) -> list[str]:
    classify = pipeline(
        "text-classification", model=str(folder), trust_remote_code=True, dtype=torch.float32
    )
    return [answer["label"] for answer in classify(inputs, batch_size=BATCH_SIZE)]


def check(run: Path, temper: Path) -> bool:
    split = json.loads((run / "summary.json").read_text(encoding="utf-8"))["split"]
    lines = (run / "outputs" / f"{split}-tuned.jsonl").read_text(encoding="utf-8").splitlines()
    rows: list[dict[str, Any]] = [json.loads(line) for line in lines]
    manifest = json.loads((run / "adapter" / "adapter.json").read_text(encoding="utf-8"))
    passes = True
    has_head = "classification_head" in manifest
    inputs = [row["input"] for row in rows]
    for kind in ["merged"] if has_head else LOADERS:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            flags = ["--adapter", str(run), "--format", kind, "--out", name]
            subprocess.run([temper, "export", *flags], check=True)
            found = labels(folder, inputs) if has_head else replies(folder, kind, inputs)
        same = sum(text == row["text"] for text, row in zip(found, rows, strict=True))
        right = sum(text == row["target"] for text, row in zip(found, rows, strict=True))
        print(
            f"{run}, {kind}: {same} of {len(rows)} as in the run; accuracy {right / len(rows):.3f}"
        )
        passes &= same >= LEAST_AGREEMENT * len(rows)
    return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="of a `choice` task")
    parser.add_argument("--temper", type=Path, default=TEMPER, help="the binary")
    arguments = parser.parse_args()
    results = [check(run, arguments.temper) for run in arguments.runs]
    if not all(results):
        raise SystemExit(
            f"an export agrees with its run on under {LEAST_AGREEMENT:.0%} of the rows"
        )


if __name__ == "__main__":
    main()
