"""Compare a release build with `transformers` on real GPT-2 and Pythia models, and on shards."""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from make_real_reference import TEXTS
from megatron_shards import save_shards
from peft import PeftModel
from torch_ilql import random_heads, save_as_trlx, steered
from torch_tuning import logprobs
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

TEMPER = Path(__file__).resolve().parent.parent / "target" / "release" / "temper"
SMALL = "distilbert/distilgpt2"
MODELS = ["openai-community/gpt2", SMALL, "EleutherAI/pythia-70m"]
SPLITS = [(1, 1), (2, 1), (4, 1), (2, 2)]
PROMPT = "The lighthouse keeper opened the"
BETAS = [0, 4, 100]
NEW_TOKENS = 20
TOLERANCE = 1e-3


def temper(*words: object) -> str:
    command = [str(word) for word in (TEMPER, *words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def rows(*words: object) -> list[dict[str, Any]]:
    return [json.loads(line) for line in temper(*words, "--json").splitlines()]


def load(name: str | Path, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()


def gap(scored: list[dict[str, Any]], model: PreTrainedModel) -> float:
    """The largest difference of a log-probability from that of `model`."""
    pairs = (zip(row["logprobs"], logprobs(model, row["token_ids"]), strict=True) for row in scored)
    return max(abs(found - wanted) for row in pairs for found, wanted in row)


def report(what: str, error: float, allowed: float = TOLERANCE) -> None:
    print(f"{what}: {error:.1e}, of {allowed:.1e} allowed", flush=True)
    assert error <= allowed


def check_models(work: Path) -> None:
    for name in MODELS:
        tokenizer, model = PreTrainedTokenizerFast.from_pretrained(name), load(name)
        scored = rows("score", "--model", name, "--input", work / "texts.jsonl")
        ids = [row["token_ids"] for row in scored]
        assert ids == [tokenizer.encode(text) for text in TEXTS]
        own = [{"token_ids": tokens, "logprobs": logprobs(model, tokens)} for tokens in ids]
        rounding = gap(own, load(name, torch.float64))
        allowed = 2 * rounding if rounding > TOLERANCE else TOLERANCE
        report(f"{name}, whose f32 is {rounding:.1e} from f64", gap(scored, model), allowed)


def check_exports(work: Path) -> None:
    """Of a LoRA on matrices that the checkpoint holds transposed."""
    config, run = work / "lora.toml", work / "run"
    config.write_text(
        f'model.source = "{SMALL}"\nadapter.kind = "lora"\ntrain.steps = 2\n'
        'task = { kind = "text", train = "texts.jsonl", validation = "texts.jsonl" }\n',
        encoding="utf-8",
    )
    temper("train", config, "--out", run)
    tuned = ["--model", SMALL, "--adapter", run]
    scored = rows("score", *tuned, "--input", work / "texts.jsonl")
    assert gap(scored, load(SMALL)) > 100 * TOLERANCE
    for form in ("merged", "peft"):
        temper("export", *tuned, "--format", form, "--out", work / form)
    report("a merged LoRA", gap(scored, load(work / "merged")))
    report("a LoRA in PEFT", gap(scored, PeftModel.from_pretrained(load(SMALL), work / "peft")))


def check_shards(work: Path) -> None:
    torch.manual_seed(0)
    model, tokenizer = load(SMALL), PreTrainedTokenizerFast.from_pretrained(SMALL)
    heads, prompt = random_heads(model), tokenizer.encode(PROMPT)
    wanted = [steered(model, heads, prompt, beta, NEW_TOKENS) for beta in BETAS]
    assert wanted[0] != wanted[1] != wanted[2]
    score = ["score", "--input", work / "texts.jsonl", "--model"]
    generate = ["generate", PROMPT, "--max-new-tokens", NEW_TOKENS, "--beta", "0,4,100", "--model"]
    whole, folder, merged = rows(*score, SMALL), work / "saved", work / "joined"
    for sizes in [None, *SPLITS]:
        if sizes is None:
            save_as_trlx(folder / "checkpoint_200" / "hf_model", model, heads, tokenizer)
        else:
            save_shards(folder, model, heads, sizes)
        temper("export", "--model", folder, "--format", "merged", "--out", merged)
        for source in (folder, merged):
            assert rows(*score, source) == whole
            assert [row["token_ids"] for row in rows(*generate, source)] == wanted
        what = f"(TP, PP) = {sizes}" if sizes else "trlX's folder"
        report(f"{what} has the same bits and text; its export", gap(whole, load(merged)))
        shutil.rmtree(folder)
        shutil.rmtree(merged)


def main() -> None:
    checks = {"models": check_models, "exports": check_exports, "shards": check_shards}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=checks)
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as name:
        lines = (json.dumps({"text": text}) + "\n" for text in TEXTS)
        (Path(name) / "texts.jsonl").write_text("".join(lines), encoding="utf-8")
        for check in [checks[only]] if only else checks.values():
            check(Path(name))


if __name__ == "__main__":
    main()
