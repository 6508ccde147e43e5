"""Measure how Temper's time and memory grow, its start, and what quantizing costs."""

import argparse
import json
import math
import os
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import torch
from huggingface_hub import snapshot_download
from inputs import (
    MODEL,
    ROOT,
    built,
    load_tokenizer,
    lora_step,
    read_rows,
    run,
    svf_step,
    write_config,
    write_rows,
)
from safetensors.torch import load_file, save_file

# Llama 3.2 3B and Llama 3.1 8B: hidden size, MLP size, layers, query heads, and a tied head or not.
SHAPES = {"3b": (3072, 8192, 28, 24, True), "8b": (4096, 14336, 32, 32, False)}
VOCABULARY, KEY_HEADS, HEAD_SIZE = 128256, 8, 128


@dataclass(frozen=True)
class Bench:
    temper: Path
    workloads: Path
    data: Path
    folder: Path

    def start(self) -> Iterator[str]:
        command = [self.temper, "generate", "--model", MODEL, "--max-new-tokens", 1, "Hello"]
        outcomes = [run(*command) for _ in range(8)][1:]
        seconds = statistics.median(outcome.seconds for outcome in outcomes)
        yield f"launch to the first token and exit: {seconds:.2f} s, {outcomes[0].gigabytes:.2f} GB"

    def rows(self) -> Iterator[str]:
        pool = read_rows(self.data / "topics/train.jsonl")
        for count in (100_000, 1_000_000):
            picks = ((index, pool[index % len(pool)]) for index in range(count))
            rows = [
                {"prompt": f"{index}: {row['text']}", "completion": row["label"]}
                for index, row in picks
            ]
            task = {"kind": "chat", "train": write_rows(self.folder / "many.jsonl", rows)}
            config = write_config(
                self.folder / "many.toml", {"task": task, "method": {"packing": "whole"}}
            )
            outcome = run(self.temper, "inspect", config)
            yield f"preparing {count:,} rows: {outcome.seconds:.1f} s, {outcome.gigabytes:.2f} GB"

    def batch(self) -> Iterator[str]:
        for rows in (2, 20):
            config = write_config(
                self.folder / "batch.toml", lora_step(self.data / "topics", self.folder, rows)
            )
            seconds = json.loads(run(self.workloads, config, "bf16", 1).output)["seconds"][0]
            yield f"a LoRA step on {rows} rows of 256 tokens: {seconds:.2f} s"

    def length(self) -> Iterator[str]:
        for tokens in (1024, 2048, 4096):
            config = write_config(
                self.folder / "long.toml", lora_step(self.data / "topics", self.folder, 1, tokens)
            )
            peak = run(self.workloads, config, "bf16", 0).gigabytes
            yield f"a LoRA step on one row of {tokens} tokens: {peak:.2f} GB"

    def perplexity(self) -> Iterator[str]:
        with (self.data / "chat/oasst_messages.jsonl").open(encoding="utf-8") as lines:
            replies = dict.fromkeys(json.loads(line)["messages"][1]["content"] for line in lines)
        rows = [{"text": text} for text in replies][::3]
        texts = write_rows(self.folder / "replies.jsonl", rows)
        sides = {precision: (MODEL, precision) for precision in ("f32", "bf16", "int8", "int4")}
        sides["llama.cpp's q4_0"] = (model_in_q4_0(self.folder / "q4_0"), "f32")
        for name, (model, precision) in sides.items():
            flags = ["--model", model, "--precision", precision, "--input", texts, "--json"]
            output = run(self.temper, "score", *flags).output
            scores = [each for line in output.splitlines() for each in json.loads(line)["logprobs"]]
            perplexity = math.exp(-statistics.fmean(scores))
            yield f"perplexity of {len(scores):,} tokens in {name}: {perplexity:.3f}"

    def large(self, shape: str) -> Iterator[str]:
        model = {"model": {"source": random_model(self.folder / shape, *SHAPES[shape])}}
        os.environ["TEMPER_CACHE"] = str(self.folder / "cache")
        # Each step comes with the gigabytes that Temper is told the machine has.
        for name, step, gigabytes in [("svf-step", svf_step, 12), ("lora-step", lora_step, 8)]:
            os.environ["TEMPER_MEMORY_GB"] = str(gigabytes)
            config = step(self.data / "topics", self.folder) | model
            outcome = run(
                self.workloads, write_config(self.folder / "large.toml", config), "int4", 0
            )
            figures = f"{outcome.gigabytes:.1f} GB, and {outcome.seconds:.0f} s with loading"
            yield f"one `{name}` on the {shape} shape in int4: {figures}"


def model_in_q4_0(folder: Path) -> str:
    """The model in f32, with the values that llama.cpp's q4_0 gives it: q8_0 for the tied head."""
    patterns = ["*.json", "merges.txt", "model.safetensors"]
    shutil.copytree(snapshot_download(MODEL, allow_patterns=patterns), folder)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            kind = gguf.GGMLQuantizationType["Q8_0" if "embed_tokens" in name else "Q4_0"]
            rounded = gguf.dequantize(gguf.quantize(tensor.float().numpy(), kind), kind)
            tensors[name] = torch.from_numpy(rounded)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def random_model(folder: Path, hidden: int, inner: int, layers: int, heads: int, tied: bool) -> str:
    """All layers get the same values, so few need decomposing. Each is still held on its own."""

    def noise(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03)

    load_tokenizer().save_pretrained(folder)
    gain, gate = torch.ones(hidden, dtype=torch.bfloat16), noise(inner, hidden)
    block = {"input_layernorm": gain, "post_attention_layernorm": gain.clone()}
    block |= {f"self_attn.{part}_proj": noise(hidden, hidden) for part in "qo"}
    block |= {f"self_attn.{part}_proj": noise(KEY_HEADS * HEAD_SIZE, hidden) for part in "kv"}
    block |= {
        "mlp.gate_proj": gate,
        "mlp.up_proj": gate.clone(),
        "mlp.down_proj": noise(hidden, inner),
    }
    tables = ["model.embed_tokens"] if tied else ["model.embed_tokens", "lm_head"]
    shards = [
        {f"model.layers.{layer}.{part}": tensor for part, tensor in block.items()}
        for layer in range(layers)
    ]
    shards.append({"model.norm": gain} | {name: noise(VOCABULARY, hidden) for name in tables})

    files: dict[str, str] = {}
    for index, shard in enumerate(shards):
        save_file(
            {f"{name}.weight": tensor for name, tensor in shard.items()},
            folder / f"{index}.safetensors",
        )
        files |= {f"{name}.weight": f"{index}.safetensors" for name in shard}
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": KEY_HEADS,
        "tie_word_embeddings": tied,
    }
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": files}), encoding="utf-8"
    )
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return str(folder)


def main() -> None:
    small = ["start", "rows", "batch", "length", "perplexity"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", choices=[*small, *SHAPES])
    parser.add_argument("--data", type=Path, default=ROOT / "data", metavar="DIR")
    arguments = parser.parse_args()
    programs = built("--bin", "temper"), built("--bench", "workloads")
    for check in arguments.checks:
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(*programs, arguments.data.resolve(), Path(folder))
            for line in bench.large(check) if check in SHAPES else getattr(bench, check)():
                print(line, flush=True)


if __name__ == "__main__":
    main()
