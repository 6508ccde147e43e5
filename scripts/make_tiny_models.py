"""Write the tiny random checkpoints under models/, each with what `transformers` computes from it.

Names as arguments limit it to those. models/README.md describes the checkpoints and the
tensors in expected.safetensors.
"""

import json
import math
import shutil
import sys
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tiny_checkpoints import (
    BEGIN_OF_TEXT,
    CHECKPOINTS,
    COMMON_CONFIG,
    SMALL_FAMILIES,
    SPECIAL_TOKENS,
    TOKENIZER_SIZE,
    Checkpoint,
)
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)

MODELS = Path(__file__).resolve().parent.parent / "models"

SEQUENCE_LENGTH = 40
PROMPT_LENGTH = 12
GREEDY_LENGTH = 24
TEMPERATURE = 0.7
KL_WEIGHT = 0.3
LORA_RANK = 2
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Héllo, wörld 12!"},
]

# Below these, rounding in f32 could pick another token or mix two singular directions.
MIN_GREEDY_MARGIN = 1e-3
MIN_SINGULAR_GAP = 5e-3

MERGE_CORPUS = """\
Hello there, world. Be brief when the answer is short, and be kind when the answer is no.
The smith heats the steel, then the steel rests in the oil, and then it is tempered.
In the café there are 12 tables and 120 chairs; the other café has 12 of each.
Hello again: yes, the world is still turning, and the question is still in the air.
"""


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def train_tokenizer() -> Tokenizer:
    """A byte-level BPE tokenizer that starts every text with <s>."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BEGIN_OF_TEXT)]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([MERGE_CORPUS], trainer)
    assert tokenizer.get_vocab_size() == TOKENIZER_SIZE
    return tokenizer


def write_tokenizer(checkpoint: Checkpoint, tokenizer: Tokenizer, folder: Path) -> None:
    def special(content: str) -> str | dict[str, str]:
        if checkpoint.transformers_4_spelling:
            return {"__type": "AddedToken", "content": content}
        return content

    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": special("<s>"),
        "eos_token": special("<|end|>"),
    }
    if checkpoint.template_in_own_file:
        (folder / "chat_template.jinja").write_text(checkpoint.template, encoding="utf-8")
    else:
        config["chat_template"] = checkpoint.template
    write_json(folder / "tokenizer_config.json", config)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


def random_matrix(rows: int, columns: int, gain: float) -> Tensor:
    """A matrix with evenly spaced singular values that scales a typical input's RMS by `gain`.

    A Gaussian matrix would have close pairs of singular values, and an SVF adapter on such a
    pair depends on which basis the solver happens to return.
    """
    rank = min(rows, columns)
    left = torch.linalg.qr(torch.randn(rows, rank, dtype=torch.float64)).Q
    right = torch.linalg.qr(torch.randn(columns, rank, dtype=torch.float64)).Q
    spectrum = torch.linspace(1.0, 0.15, rank, dtype=torch.float64)
    spectrum *= gain * rows**0.5 / spectrum.norm()
    return (left * spectrum) @ right.T


def random_parameter(name: str, shape: torch.Size) -> Tensor:
    """Values large enough that leaving out any part of the architecture changes the logits."""
    module, kind = name.split(".")[-2:]
    if kind == "bias":
        return 0.3 * torch.randn(shape)
    if kind in ("A_log", "dt_bias"):
        return -1.0 + 0.7 * torch.randn(shape)
    if module in ("conv", "conv1d"):
        return 0.7 * torch.randn(shape)
    if module in ("q_norm", "k_norm"):
        return 1.4 + 0.3 * torch.randn(shape)
    if module in ("norm", "embedding_norm", "ln_f", "final_layer_norm"):
        # With only positive gains before a tied head, greedy decoding repeats one token.
        return torch.randn(shape).sign() + 0.3 * torch.randn(shape)
    if module.endswith(("norm", "ln_1", "ln_2")):
        return 1.0 + 0.3 * torch.randn(shape)
    if module in ("embed_tokens", "wte", "wpe", "embed_in", "embed_out", "lm_head"):
        return 0.25 * torch.randn(shape)
    if len(shape) == 3:
        # All experts in one tensor, in which each has its gate above its up matrix.
        count = shape[0] * (2 if kind == "gate_up_proj" else 1)
        rows = shape[0] * shape[1] // count
        return torch.cat([random_matrix(rows, shape[2], 1.0) for _ in range(count)]).view(shape)
    rows, columns = shape
    gain = {"q_proj": 1.4, "k_proj": 1.4, "o_proj": 0.3}.get(module, 1.0)
    return random_matrix(rows, columns, gain)


def respell_for_transformers_4(path: Path) -> None:
    """Rewrite a config.json with the key names that most published checkpoints still use."""
    config = json.loads(path.read_text(encoding="utf-8"))
    rope = config.pop("rope_parameters")
    rope["type"] = rope.pop("rope_type")
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = rope
    config["torch_dtype"] = config.pop("dtype")
    for key in ("head_dim", "layer_types", "transformers_version"):
        config.pop(key, None)
    write_json(path, config)


def write_model(checkpoint: Checkpoint, folder: Path) -> None:
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**COMMON_CONFIG | checkpoint.config)
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # A vector that starts at zero is a bias, or the weight of a norm that adds 1 to it.
            is_zero_centered = name.endswith(".weight") and not parameter.any()
            parameter.copy_(random_parameter(name, parameter.shape) - is_zero_centered * 1.0)
    model.generation_config = GenerationConfig(
        bos_token_id=BEGIN_OF_TEXT, eos_token_id=checkpoint.end_tokens
    )
    model.to(checkpoint.dtype).save_pretrained(folder, max_shard_size=checkpoint.max_shard_size)
    if checkpoint.transformers_4_spelling:
        respell_for_transformers_4(folder / "config.json")


def greedy_continuation(model: PreTrainedModel, prompt: Tensor) -> Tensor:
    """Decode without a cache, and without stopping at end tokens."""
    tokens = prompt
    for _ in range(GREEDY_LENGTH):
        top = model(tokens[None]).logits[0, -1].topk(2)
        assert top.values[0] - top.values[1] > MIN_GREEDY_MARGIN, "greedy decoding nearly ties"
        tokens = torch.cat([tokens, top.indices[:1]])
    return tokens[len(prompt) :]


def chat_ids(folder: Path) -> Tensor:
    # AutoTokenizer would swap in Qwen's own pre-tokenizer for any model of type qwen2.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    encoding = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)
    return torch.tensor(encoding["input_ids"])


def svf_weight(weight: Tensor, z: Tensor) -> Tensor:
    """U diag(c s sigmoid(z)) Vᵀ, where c keeps the sum of the singular values."""
    u, s, vt = torch.linalg.svd(weight, full_matrices=False)
    assert -s.diff().max() > MIN_SINGULAR_GAP * s[0], "two singular values nearly coincide"
    masked = s * z.sigmoid()
    return (u * masked * (s.sum() / masked.sum())) @ vt


def next_token_logprobs(logprobs: Tensor, tokens: Tensor) -> Tensor:
    """Pick log p(tokens[t + 1]) out of row t."""
    return logprobs.gather(1, tokens[1:, None]).squeeze(1)


def total_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p ‖ q), summed over positions."""
    return (log_p.exp() * (log_p - log_q)).sum()


def holds_experts(name: str) -> bool:
    return name.endswith(("experts.gate_up_proj", "experts.down_proj"))


def expert_names(model: PreTrainedModel, name: str) -> list[str]:
    """What Temper calls the matrices in a tensor of all experts, in their order there."""
    module, kind = name.rsplit(".", 1)
    parts = ["gate_proj", "up_proj", "down_proj"]
    if model.config.model_type == "mixtral":
        module, parts = module.replace(".mlp.", ".block_sparse_moe."), ["w1", "w3", "w2"]
    own = parts[:2] if kind == "gate_up_proj" else parts[2:]
    return [f"{module}.{id}.{part}" for id in range(len(model.get_parameter(name))) for part in own]


def projections(model: PreTrainedModel) -> dict[str, Tensor]:
    """The matrices of the blocks, without the routers."""
    found: dict[str, Tensor] = {}
    for name, weight in model.named_parameters():
        module = name.removesuffix(".weight")
        if holds_experts(name):
            names = expert_names(model, name)
            found |= dict(zip(names, weight.flatten(0, 1).chunk(len(names)), strict=True))
        elif weight.dim() == 2 and any(part.isdigit() for part in name.split(".")):
            found |= {} if module.endswith(("gate", "router")) else {module: weight}
    return found


def as_parameters(model: PreTrainedModel, matrices: dict[str, Tensor]) -> dict[str, Tensor]:
    """The reverse of `projections`."""
    return {
        name: torch.cat([matrices[part] for part in expert_names(model, name)]).view(weight.shape)
        if holds_experts(name)
        else matrices.get(name.removesuffix(".weight"), weight)
        for name, weight in model.named_parameters()
    }


def prefix_logits(model: PreTrainedModel, matrices: dict[str, Tensor], tokens: Tensor) -> Tensor:
    """Row t has the logits after `tokens[: t + 1]` alone. Under LongRoPE, that takes two passes."""
    parameters = as_parameters(model, matrices)
    logits = torch.func.functional_call(model, parameters, tokens[None]).logits[0]
    if getattr(model.config, "rope_parameters", {}).get("rope_type") == "longrope":
        short = tokens[None, : model.config.original_max_position_embeddings]
        of_short = torch.func.functional_call(model, parameters, short).logits[0]
        logits = torch.cat([of_short, logits[len(of_short) :]])
    return logits[:-1].double()


def svf_results(
    model: PreTrainedModel,
    matrices: dict[str, Tensor],
    z: dict[str, Tensor],
    tokens: Tensor,
    weights: Tensor,
) -> dict[str, Tensor]:
    """Logits, and under the adapter `z` a policy-gradient loss, in the precision of `model`."""
    base_logits = model(tokens[None]).logits[0].double()
    adapted = {name: svf_weight(matrices[name], z[name]).to(model.dtype) for name in matrices}
    output = torch.func.functional_call(model, as_parameters(model, adapted), tokens[None])
    logits = output.logits[0, :-1].double()
    results = {
        "logits": base_logits,
        "adapted_logprobs": next_token_logprobs(logits.log_softmax(-1), tokens),
    }

    frozen = {name: matrix.to(model.dtype) for name, matrix in matrices.items()}
    policy = (prefix_logits(model, adapted, tokens) / TEMPERATURE).log_softmax(-1)
    base = (prefix_logits(model, frozen, tokens) / TEMPERATURE).log_softmax(-1)
    divergences = {"policy_base": total_kl(policy, base), "base_policy": total_kl(base, policy)}
    for direction, divergence in divergences.items():
        loss = -weights @ next_token_logprobs(policy, tokens) + KL_WEIGHT * divergence
        results[f"loss.{direction}"] = loss[None]
        for name, gradient in torch.autograd.grad(loss, z, retain_graph=True).items():
            results[f"grad.{direction}.{name}"] = gradient
    return results


def lora_results(
    model: PreTrainedModel, matrices: dict[str, Tensor], tokens: Tensor, weights: Tensor
) -> dict[str, Tensor]:
    """A random LoRA of scaling 1 on all `matrices`, and its gradient, both flat in name order."""
    factors = []
    adapted = {}
    for name, matrix in sorted(matrices.items()):
        a = (0.2 * torch.randn(LORA_RANK, matrix.shape[1])).double().requires_grad_()
        b = (0.2 * torch.randn(matrix.shape[0], LORA_RANK)).double().requires_grad_()
        factors += [a, b]
        adapted[name] = matrix + b @ a
    logprobs = prefix_logits(model, adapted, tokens).log_softmax(-1)
    loss = -weights @ next_token_logprobs(logprobs, tokens)
    return {
        "lora": torch.cat([factor.flatten() for factor in factors]),
        "lora_grad": torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, factors)]),
    }


def rounding_errors(rounded: dict[str, Tensor], exact: dict[str, Tensor]) -> dict[str, Tensor]:
    """The logits' mean error, and the length of the gradient's error as a share of its own."""
    names = [name for name in exact if name.startswith("grad.policy_base.")]
    found, wanted = (torch.cat([results[name] for name in names]) for results in (rounded, exact))
    return {
        "bf16_error.logits": (rounded["logits"] - exact["logits"]).abs().mean()[None],
        "bf16_error.grad": ((found - wanted).norm() / wanted.norm())[None],
    }


def renormalised(_module: object, _inputs: object, routed: tuple[Tensor, ...]) -> object:
    logits, weights, experts = routed
    return logits, weights / weights.sum(-1, keepdim=True), experts


def load_model(folder: Path, dtype: torch.dtype) -> PreTrainedModel:
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    if model.config.model_type == "deepseek_v2":
        # DeepSeek's own code sharpens the scores and heeds norm_topk_prob. `transformers` has done
        # the first only since version 5, and does not do the second.
        rope, attention = model.config.rope_parameters, model.model.layers[0].self_attn
        growth = 1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])
        assert math.isclose(attention.scaling, growth**2 / math.sqrt(attention.qk_head_dim))
        for name, module in model.named_modules():
            if name.endswith("mlp.gate") and model.config.norm_topk_prob:
                module.register_forward_hook(renormalised)
    return model


def write_expectations(folder: Path) -> None:
    """Work from the files alone, so that the results reflect their rounding and their spelling."""
    model = load_model(folder, torch.float64).requires_grad_(False)
    matrices = projections(model)
    tokens = torch.randint(TOKENIZER_SIZE, (SEQUENCE_LENGTH,))
    # Drawn in f32, so that the stored values are exactly the ones used.
    z = {
        name: (0.5 * torch.randn(min(matrix.shape))).double().requires_grad_()
        for name, matrix in matrices.items()
    }
    weights = torch.randn(len(tokens) - 1).double()
    exact = svf_results(model, matrices, z, tokens, weights)
    coarse = load_model(folder, torch.bfloat16).requires_grad_(False)
    rounded = svf_results(coarse, matrices, z, tokens, weights)
    expected = {
        "tokens": tokens,
        "weights": weights,
        "greedy": greedy_continuation(model, tokens[:PROMPT_LENGTH]),
        "chat": chat_ids(folder),
        **{f"z.{name}": value for name, value in z.items()},
        **exact,
        **rounding_errors(rounded, exact),
    }
    if folder.name in SMALL_FAMILIES:
        expected |= lora_results(model, matrices, tokens, weights)
    stored = {
        name: value.detach().to(torch.float32 if value.is_floating_point() else torch.int32)
        for name, value in expected.items()
    }
    save_file(stored, folder / "expected.safetensors")


def main() -> None:
    tokenizer = train_tokenizer()
    for checkpoint in CHECKPOINTS:
        if sys.argv[1:] and checkpoint.name not in sys.argv[1:]:
            continue
        folder = MODELS / checkpoint.name
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(zlib.crc32(checkpoint.name.encode()))
        write_model(checkpoint, folder)
        write_tokenizer(checkpoint, tokenizer, folder)
        write_expectations(folder)
        print(f"wrote {folder}")


if __name__ == "__main__":
    main()
