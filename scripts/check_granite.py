"""Compare a release build with `transformers` on Granite 3.1 1B-A400M, in f32."""

import json
import tempfile
from pathlib import Path

import torch
from check_gpt_and_shards import gap, load, report, rows, temper
from make_real_reference import TEXTS
from torch import Tensor
from transformers import PreTrainedModel

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


@torch.no_grad()
def routed(model: PreTrainedModel, sequences: list[list[int]]) -> Tensor:
    """For each layer and expert, how often it is chosen and the sum of its weights."""
    config = model.config
    sums = torch.zeros(2, config.num_hidden_layers, config.num_local_experts, dtype=torch.float64)
    inputs: list[Tensor] = []
    blocks = [layer.block_sparse_moe for layer in model.model.layers]
    for block in blocks:
        block.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0]))
    for tokens in sequences:
        inputs.clear()
        model.model(torch.tensor([tokens]))
        for layer, (block, hidden) in enumerate(zip(blocks, inputs, strict=True)):
            top = (hidden @ block.router.weight.T).topk(config.num_experts_per_tok)
            weights = top.values.softmax(-1).flatten().double()
            sums[0, layer].index_add_(0, top.indices.flatten(), torch.ones_like(weights))
            sums[1, layer].index_add_(0, top.indices.flatten(), weights)
    return sums


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        texts, config, out = (Path(name) / part for part in ("texts.jsonl", "task.toml", "out"))
        texts.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS), "utf-8")
        config.write_text(
            f'model = {{ source = "{MODEL}", precision = "f32" }}\n'
            'task = { kind = "text", train = "texts.jsonl", validation = "texts.jsonl" }\n',
            encoding="utf-8",
        )
        scored = rows("score", "--model", MODEL, "--precision", "f32", "--input", texts)
        temper("routing", "score", config, "--out", out)
        scores = json.loads((out / "expert_scores.json").read_text(encoding="utf-8"))

    model, tokens = load(MODEL), scores["tokens"]
    report("log-probabilities", gap(scored, model))
    # A training row closes with the end token.
    sequences = [[*row["token_ids"], model.config.eos_token_id] for row in scored]
    assert sum(map(len, sequences)) == tokens
    counts, weights = routed(model, sequences)
    shares, gates = (
        torch.tensor([list(row.values()) for row in scores[kind].values()], dtype=torch.float64)
        for kind in ("token_scores", "gate_scores")
    )
    moved = (shares * tokens * model.config.num_experts_per_tok - counts).abs().sum() / 2
    print(f"of {counts.sum():.0f} choices for {tokens} tokens, {moved:.0f} went to other experts")
    report("gate scores", float((gates - weights / tokens).abs().max()))


if __name__ == "__main__":
    main()
