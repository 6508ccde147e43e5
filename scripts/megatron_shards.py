"""Split a GPT-2 and its ILQL heads into the files that NeMo's Megatron GPT would save."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

# A tensor's name, its whole value, and the axis along which ranks divide it, if they do.
Piece = tuple[str, Tensor, int | None]

YAML = """\
name: megatron_gpt
trainer:
  devices: {ranks}
model:
  tensor_model_parallel_size: {ranks}
  pipeline_model_parallel_size: {stages}
  encoder_seq_length: {config.n_positions}
  max_position_embeddings: ${{.encoder_seq_length}}
  num_layers: {config.n_layer}
  hidden_size: {config.n_embd}
  ffn_hidden_size: {inner}
  num_attention_heads: {config.n_head}
  kv_channels: null
  apply_query_key_layer_scaling: True
  layernorm_epsilon: {epsilon}
  make_vocab_size_divisible_by: {multiple}
  tokenizer:
    library: megatron
    type: GPT2BPETokenizer
    vocab_file: null
    merge_file: null
"""


def padded(table: Tensor, multiple: int) -> Tensor:
    """With rows that would win any softmax, so that a reader which keeps them is found out."""
    return torch.cat([table, table.new_full((-len(table) % multiple, *table.shape[1:]), 9.0)])


def linear(name: str, weight: Tensor, bias: Tensor, axis: int) -> Iterator[Piece]:
    yield f"{name}.weight", weight, axis
    yield f"{name}.bias", bias, 0 if axis == 0 else None


def norm(name: str, module: nn.LayerNorm) -> Iterator[Piece]:
    return ((f"{name}.{kind}", value, None) for kind, value in module.named_parameters())


def block_pieces(block: nn.Module, name: str, heads: int) -> Iterator[Piece]:
    def by_head(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (3, heads, -1)).transpose(0, 1).flatten(0, 2)

    fused = block.attn.c_attn
    yield from norm(f"{name}.input_layernorm", block.ln_1)
    yield from norm(f"{name}.post_attention_layernorm", block.ln_2)
    qkv = by_head(fused.weight.T), by_head(fused.bias)
    yield from linear(f"{name}.self_attention.query_key_value", *qkv, axis=0)
    for part, module, axis in [
        ("self_attention.dense", block.attn.c_proj, 1),
        ("mlp.dense_h_to_4h", block.mlp.c_fc, 0),
        ("mlp.dense_4h_to_h", block.mlp.c_proj, 1),
    ]:
        yield from linear(f"{name}.{part}", module.weight.T, module.bias, axis)


def head_pieces(heads: nn.ModuleDict, multiple: int) -> Iterator[Piece]:
    for name, module in heads.named_modules():
        if isinstance(module, nn.Linear):
            weight, bias = module.weight, module.bias
            if "q_heads" in name and name.endswith(".2"):
                weight, bias = padded(weight, multiple), padded(bias, multiple)
            axis = 0 if weight.shape[1] < weight.shape[0] else 1
            yield from linear(f"model.other_heads.{name}.layer", weight, bias, axis)


def stage_pieces(
    model: PreTrainedModel, heads: nn.ModuleDict | None, stage: int, stages: int, multiple: int
) -> Iterator[Piece]:
    trunk, is_last = model.transformer, stage == stages - 1
    prefix = "model." + "language_model." * (2 if is_last and heads is not None else 1)
    embedding, each = padded(trunk.wte.weight, multiple), len(trunk.h) // stages
    if stage == 0:
        yield f"{prefix}embedding.word_embeddings.weight", embedding, 0
        yield f"{prefix}embedding.position_embeddings.weight", trunk.wpe.weight, None
    for local, block in enumerate(trunk.h[stage * each : (stage + 1) * each]):
        yield from block_pieces(block, f"{prefix}encoder.layers.{local}", model.config.n_head)
    if is_last:
        yield from norm(f"{prefix}encoder.final_layernorm", trunk.ln_f)
        if stages > 1:
            yield "model.word_embeddings.weight", embedding, 0
        if stages > 1 and heads is not None:
            yield "model.language_model.word_embeddings.weight", embedding, 0
        if heads is not None:
            yield from head_pieces(heads, multiple)


def rank_folder(rank: int, stage: int, ranks: int, stages: int) -> str:
    if stages > 1:
        return f"tp_rank_{rank:02}_pp_rank_{stage:03}"
    return f"mp_rank_{rank:02}" if ranks > 1 else ""


@torch.no_grad()
def save_shards(
    folder: Path,
    model: PreTrainedModel,
    heads: nn.ModuleDict | None,
    sizes: tuple[int, int],
    multiple: int = 128,
    step: int = 200,
) -> None:
    """For tensor- and pipeline-parallel `sizes`, with a YAML file but no tokenizer."""
    ranks, stages = sizes
    name = f"megatron_gpt-loss=3.10-step={step}.ckpt"
    for stage in range(stages):
        pieces = list(stage_pieces(model, heads, stage, stages, multiple * ranks))
        for rank in range(ranks):
            tensors = {
                key: (whole if axis is None else whole.chunk(ranks, axis)[rank]).clone(
                    memory_format=torch.contiguous_format
                )
                for key, whole, axis in pieces
            }
            # Beside the tensors stand objects of classes that a reader must step over.
            saved = {
                "global_step": step,
                "state_dict": tensors,
                "optimizer_states": [{"state": {0: {"exp_avg": torch.zeros(3)}}}],
                "hyper_parameters": {"cfg": Namespace(num_layers=model.config.n_layer)},
            }
            path = folder / rank_folder(rank, stage, ranks, stages) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(saved, path)
    config = model.config
    text = YAML.format(
        config=config,
        ranks=ranks,
        stages=stages,
        multiple=multiple,
        inner=config.n_inner or "${multiply:4, ${.hidden_size}}",
        epsilon=f"{config.layer_norm_epsilon:.0e}",
    )
    (folder / "megatron.yaml").write_text(text, encoding="utf-8")
