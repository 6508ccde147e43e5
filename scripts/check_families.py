"""Compare a release build with `transformers` and PEFT, family by family, in f32.

With names of real models as arguments, it compares their log-probabilities. Without any, it trains
a LoRA for tiny models, multimodal ones too, and loads the exports. It also has Temper read experts
that were saved as `transformers` holds them in memory.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from check_gpt_and_shards import gap, load, report, rows, temper
from make_real_reference import TEXTS
from make_tiny_models import MODELS
from peft import PeftModel
from safetensors.torch import load_file
from tiny_checkpoints import SMALL_FAMILIES, SPARSE_FAMILIES
from transformers import AutoConfig, AutoModelForImageTextToText

TINY_TOLERANCE = 1e-4
SIGLIP = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
# For a tiny model: the `model_type` that wraps it, and its vision tower.
MULTIMODAL: dict[str, tuple[str, dict[str, Any]]] = {
    "gemma3": ("gemma3", SIGLIP | {"image_size": 32, "patch_size": 2}),
    "lfm2": ("lfm2_vl", SIGLIP),
    "mistral": ("mistral3", SIGLIP),
    "qwen3.5": ("qwen3_5", {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}),
}


def score(work: Path, *source: object) -> list[dict[str, Any]]:
    return rows("score", *source, "--precision", "f32", "--input", work / "texts.jsonl")


def copy_tokenizer(name: str, folder: Path) -> None:
    for pattern in ("tokenizer*", "*.jinja"):
        for file in (MODELS / name).glob(pattern):
            shutil.copy(file, folder)


def write_multimodal(name: str, folder: Path) -> None:
    model_type, vision_config = MULTIMODAL[name]
    text_model = load(MODELS / name)
    config = AutoConfig.for_model(
        model_type,
        text_config=text_model.config.to_dict(),
        vision_config=vision_config,
        tie_word_embeddings=text_model.config.tie_word_embeddings,
    )
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    model.lm_head.load_state_dict(text_model.lm_head.state_dict())
    model.save_pretrained(folder)
    copy_tokenizer(name, folder)


def check_exports(work: Path, model: Path) -> Path:
    """Returns the folder of the merged export."""
    out = Path(tempfile.mkdtemp(dir=work))
    # These two wrappers have no class for text alone.
    has_causal_lm = not model.name.endswith(("lfm2_vl", "mistral3"))
    load_model = load if has_causal_lm else AutoModelForImageTextToText.from_pretrained
    temper("train", work / "lora.toml", "--set", f"model.source={model}", "--out", out / "run")
    tuned = ["--model", model, "--adapter", out / "run"]
    scored = score(work, *tuned)
    assert gap(scored, load_model(model)) > 100 * TINY_TOLERANCE
    for form in ("merged", "peft"):
        temper("export", *tuned, "--format", form, "--out", out / form)
    report(f"{model.name}, merged", gap(scored, load_model(out / "merged")), TINY_TOLERANCE)
    with_peft = PeftModel.from_pretrained(load_model(model), out / "peft")
    report(f"{model.name}, PEFT", gap(scored, with_peft), TINY_TOLERANCE)
    with_peft.save_pretrained(out / "saved")
    read_back = score(work, "--model", model, "--adapter", out / "saved")
    report(f"{model.name}, from PEFT", gap(read_back, with_peft), TINY_TOLERANCE)
    return out / "merged"


def check_tiny_models(work: Path) -> None:
    (work / "lora.toml").write_text(
        'model.precision = "f32"\nadapter.kind = "lora"\n'
        "train = { steps = 3, learning_rate = 0.01 }\n"
        'task = { kind = "text", train = "texts.jsonl", validation = "texts.jsonl" }\n',
        encoding="utf-8",
    )
    for name in SMALL_FAMILIES:
        check_exports(work, MODELS / name)
    for name, (model_type, _) in MULTIMODAL.items():
        folder = work / f"multimodal-{model_type}"
        write_multimodal(name, folder)
        merged = load_file(check_exports(work, folder) / "model.safetensors")
        original = load_file(folder / "model.safetensors")
        assert merged.keys() == original.keys()
        assert all(
            torch.equal(merged[key], original[key].float()) for key in merged if "vis" in key
        )
    for name in SPARSE_FAMILIES:
        folder = work / f"fused-{name}"
        load(MODELS / name).save_pretrained(folder, save_original_format=False)
        copy_tokenizer(name, folder)
        assert score(work, "--model", folder) == score(work, "--model", MODELS / name)
        print(f"{name}: fused experts give the same bits")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        texts = TEXTS if sys.argv[1:] else [text[:200] for text in TEXTS]
        lines = (json.dumps({"text": text}) + "\n" for text in texts)
        (work / "texts.jsonl").write_text("".join(lines), encoding="utf-8")
        if not sys.argv[1:]:
            check_tiny_models(work)
        for model in sys.argv[1:]:
            report(model, gap(score(work, "--model", model), load(model)))


if __name__ == "__main__":
    main()
