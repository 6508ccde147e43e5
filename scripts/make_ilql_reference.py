"""Write tests/reference/ilql: the tiny GPT-2 with random value heads, as trlX and NeMo save it.

expected.json has what PyTorch computes from it: steered tokens, and each loss term with a digest
of its gradient for every tensor.
"""

import json
import shutil
from argparse import Namespace
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import torch
from megatron_shards import save_shards
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch_ilql import Trajectory, losses, random_heads, save_as_trlx, steered
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

ROOT = Path(__file__).resolve().parent.parent
MODEL = ROOT / "models" / "gpt2"
OUT = ROOT / "tests" / "reference" / "ilql"
PROMPT = "The smith heats the steel"
BETAS = [0, 4, 100]
AWAC_BETA = 0.8
# One turn, two turns, and a row that shares the start of the first.
BATCH = [
    Trajectory([5, 6, 7, 8, 4], [2, 3, 4], 1.25),
    Trajectory([20, 300, 22, 23, 24, 7, 7, 4], [1, 2, 5, 6, 7], -0.75),
    Trajectory([5, 6, 7, 90], [1, 2, 3], 0.0),
]


def digest(gradient: Tensor) -> list[float]:
    """Its length, and its products with three waves, which tell where each value stands."""
    flat = gradient.flatten()
    waves = [(torch.arange(len(flat), dtype=flat.dtype) * rate).cos() for rate in (0.1, 1.0, 2.3)]
    return [float(f"{value:.7g}") for value in [flat.norm(), *(flat @ wave for wave in waves)]]


def terms(model: PreTrainedModel, heads: nn.ModuleDict) -> dict[str, Any]:
    trained = dict(model.named_parameters()) | dict(heads.named_parameters("ilql_heads"))
    trained = {name: value for name, value in trained.items() if "target" not in name}
    found = {}
    for term, loss in losses(model, heads, BATCH, AWAC_BETA).items():
        gradients = torch.autograd.grad(loss, trained, retain_graph=True, materialize_grads=True)
        found[f"loss_{term}"] = loss.item()
        found[f"gradient_{term}"] = {
            # Temper holds every matrix as [out, in].
            name: digest(value.T if ".h." in name and value.dim() == 2 else value)
            for name, value in gradients.items()
        }
    return found


def write_checkpoints(model: PreTrainedModel, heads: nn.ModuleDict) -> None:
    # NeMo's GPT ends its texts with this token.
    text = (MODEL / "tokenizer.json").read_text(encoding="utf-8")
    inner = Tokenizer.from_str(text.replace("<|end|>", "<|endoftext|>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|endoftext|>")
    save_as_trlx(OUT / "trlx", model, heads, tokenizer)
    inner.save(str(OUT / "trlx" / "tokenizer.json"), pretty=False)
    save_shards(OUT / "tp2-pp2", model, heads, (2, 2), multiple=8)
    save_shards(OUT / "tp4", model, None, (4, 1), multiple=8)
    save_shards(OUT / "whole", model, None, (1, 1), multiple=8)
    # One shard that does not belong with the others, in each of two ways.
    shard = next((OUT / "tp4" / "mp_rank_02").iterdir())
    for name in ("stale", "drifted"):
        saved = torch.load(shard, weights_only=False)
        if name == "stale":
            saved["global_step"] = 100
        else:
            saved["state_dict"]["model.language_model.encoder.final_layernorm.bias"][0] += 1
        torch.save(saved, OUT / f"{name}.shard")


def write_odd_files() -> None:
    """Views of one storage, beside the kinds of object that trainers keep in a checkpoint."""
    table = torch.arange(6.0).reshape(2, 3)
    tensors = {
        "turned": table.T,
        "part": table[1, 1:],
        "parameter": nn.Parameter(torch.tensor([1.5], dtype=torch.float64)),
        "inner": {"half": torch.tensor([0.5, -2.0], dtype=torch.float16)},
    }
    settings = Namespace(cache=defaultdict(dict, now={("%H",): "12"}), window=deque([1.5, 2**70]))
    settings.parent = settings
    keyed = {Namespace: {1, 2}, 0.5: b"bytes", None: torch.zeros(1, dtype=torch.int64)}
    saved = {"callbacks": keyed, "cfg": settings, "state_dict": tensors, "global_step": 70_000}
    torch.save(saved, OUT / "odd.pt", pickle_protocol=4)
    torch.save(saved, OUT / "odd-legacy.pt", _use_new_zipfile_serialization=False)


def main() -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).eval()
    heads = random_heads(model).bfloat16()
    write_checkpoints(model, heads)
    write_odd_files()
    model, heads = model.double(), heads.double()
    prompt = PreTrainedTokenizerFast.from_pretrained(MODEL).encode(PROMPT)
    expected = {
        "prompt": PROMPT,
        "steered": {beta: steered(model, heads, prompt, beta, 12) for beta in BETAS},
        "awac_beta": AWAC_BETA,
        "batch": [trajectory._asdict() for trajectory in BATCH],
        **terms(model, heads),
    }
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
    (OUT / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
