"""Write what PyTorch, PEFT and PyArrow make of the tiny models and a few rows, for the tests."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from make_tiny_models import load_model
from peft import LoraConfig, PeftModel, get_peft_model
from tiny_checkpoints import CHECKPOINTS
from torch_tuning import STEPS, TRAIN_KEYS, Messages, labelled, logprobs, tune
from transformers import PreTrainedModel, PreTrainedTokenizerFast

ROOT = Path(__file__).resolve().parent.parent
OUT = ROOT / "tests" / "reference"
END_TOKENS = [4, 5]
RATES = {"full": 1e-3, "lora": 1e-2}
TEXT = "The smith heats the steel, and the café has 12 tables."
TURNS = [
    ["Is the steel hot?", "Yes, it rests in the oil."],
    ["How many tables?", "There are 12.", "And chairs?", "120, in the café."],
    ["Is the world turning?", "Still."],
]
CONVERSATIONS: list[Messages] = [
    [{"role": ["user", "assistant"][at % 2], "content": text} for at, text in enumerate(turns)]
    for turns in TURNS
]


def load(name: str) -> PreTrainedModel:
    return load_model(ROOT / "models" / name, torch.float32)


def saved_lora(folder: str, config: LoraConfig) -> PeftModel:
    """A LoRA of the tiny Llama with both factors random, saved without this machine's paths."""
    torch.manual_seed(0)
    model = get_peft_model(load("llama"), config)
    config.base_model_name_or_path = "models/llama"
    model.save_pretrained(OUT / folder, save_embedding_layers=False)
    (OUT / folder / "README.md").unlink()
    return model


def main() -> None:
    losses: dict[str, list[float]] = {}
    for name in (checkpoint.name for checkpoint in CHECKPOINTS):
        tokenizer = PreTrainedTokenizerFast.from_pretrained(ROOT / "models" / name)
        batches = [
            [labelled(tokenizer, messages, END_TOKENS) for messages in CONVERSATIONS]
        ] * STEPS
        losses[name] = tune(load(name), batches, RATES["full"])
        if name == "llama":
            plain = LoraConfig(
                r=2, lora_alpha=3, target_modules="all-linear", init_lora_weights=False
            )
            losses["lora"] = tune(saved_lora("peft-plain", plain), batches, RATES["lora"])

    varied = LoraConfig(
        r=2,
        lora_alpha=1,
        use_rslora=True,
        target_modules=["q_proj", "down_proj"],
        rank_pattern={"layers.1.mlp.down_proj": 3},
        alpha_pattern={"q_proj": 2},
        init_lora_weights=False,
    )
    reference: dict[str, Any] = {
        "conversations": CONVERSATIONS,
        "train": TRAIN_KEYS,
        "rates": RATES,
        "losses": losses,
        "text": TEXT,
        "logprobs": logprobs(saved_lora("peft-varied", varied), tokenizer.encode(TEXT)),
    }
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in reference.items())
    (OUT / "tuning.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")

    rows = {"text": ['a, "b"\nc', "é"], "label": [1, 2], "messages": CONVERSATIONS[:2]}
    codecs = {"text": "zstd", "label": "snappy", "messages": "gzip"}
    pq.write_table(pa.table(rows), OUT / "rows.parquet", compression=codecs, store_schema=False)


if __name__ == "__main__":
    main()
