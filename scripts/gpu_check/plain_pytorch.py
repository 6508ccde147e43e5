"""The workloads of `temper bench` in eager PyTorch and bf16, with nothing but `torch` itself.

The model is Llama or Qwen3 with random weights. It has none of the bookkeeping of `transformers`
or PEFT, and takes every shortcut that a workload allows, so it is no slower than they are.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

DTYPE = torch.bfloat16
MAX_POSITIONS = 256
MAX_TIMINGS = 5
TIME_BUDGET_SECONDS = 10
MLP = ("gate_proj", "up_proj", "down_proj")
CEM_POPULATION = 32

Work = Callable[[], object]
KvCache = dict[int, tuple[Tensor, Tensor]]
# A linear layer is known by its decoder layer and its name.
Module = tuple[int, str]


def random_matrix(*shape: int, std: float = 0.02) -> Tensor:
    return torch.randn(*shape, dtype=DTYPE) * std


class Decoder:
    def __init__(self, config_path: Path) -> None:
        config = json.loads(config_path.read_text(encoding="utf-8"))
        self.num_layers: int = config["num_hidden_layers"]
        self.vocab_size: int = config["vocab_size"]
        self.head_dim: int = config["head_dim"]
        self.has_qk_norm = config["model_type"] == "qwen3"
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        q_size = config["num_attention_heads"] * self.head_dim
        kv_size = config["num_key_value_heads"] * self.head_dim
        shapes = {
            "q_proj": (q_size, hidden),
            "k_proj": (kv_size, hidden),
            "v_proj": (kv_size, hidden),
            "o_proj": (hidden, q_size),
            "gate_proj": (inner, hidden),
            "up_proj": (inner, hidden),
            "down_proj": (hidden, inner),
        }
        self.weights: dict[Module, Tensor] = {
            (layer, name): random_matrix(*shape)
            for layer in range(self.num_layers)
            for name, shape in shapes.items()
        }
        self.embedding = random_matrix(self.vocab_size, hidden)
        is_tied = config["tie_word_embeddings"]
        self.lm_head = self.embedding if is_tied else random_matrix(self.vocab_size, hidden)
        self.norm_weight = torch.ones(hidden, dtype=DTYPE)
        self.head_norm_weight = torch.ones(self.head_dim, dtype=DTYPE)
        inv_freq = 10_000 ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = torch.outer(torch.arange(MAX_POSITIONS), inv_freq).repeat(1, 2)
        self.cos, self.sin = angles.cos().to(DTYPE), angles.sin().to(DTYPE)
        # A workload's adapter: matrices in place of the model's own, and LoRA's A and B.
        self.replaced: dict[Module, Tensor] = {}
        self.lora: dict[Module, tuple[Tensor, Tensor]] = {}

    def linear(self, x: Tensor, layer: int, name: str) -> Tensor:
        module = (layer, name)
        output = functional.linear(x, self.replaced.get(module, self.weights[module]))
        if module not in self.lora:
            return output
        a, b = self.lora[module]
        return output.add(
            functional.linear(functional.linear(x, a.to(DTYPE)), b.to(DTYPE)), alpha=2
        )

    def attention(self, x: Tensor, layer: int, start: int, kv_cache: KvCache | None) -> Tensor:
        batch, length, _ = x.shape
        q, k, v = (
            self.linear(x, layer, name).view(batch, length, -1, self.head_dim).transpose(1, 2)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        if self.has_qk_norm:
            q, k = rms_norm(q, self.head_norm_weight), rms_norm(k, self.head_norm_weight)
        cos, sin = self.cos[start : start + length], self.sin[start : start + length]
        q, k = q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin
        if kv_cache is not None:
            if layer in kv_cache:
                past_k, past_v = kv_cache[layer]
                k, v = torch.cat([past_k, k], dim=2), torch.cat([past_v, v], dim=2)
            kv_cache[layer] = (k, v)
        output = functional.scaled_dot_product_attention(
            q, k, v, is_causal=start == 0, enable_gqa=True
        )
        return self.linear(output.transpose(1, 2).reshape(batch, length, -1), layer, "o_proj")

    def hidden_states(
        self, tokens: Tensor, start: int = 0, kv_cache: KvCache | None = None
    ) -> Tensor:
        hidden = functional.embedding(tokens, self.embedding)
        for layer in range(self.num_layers):
            hidden = hidden + self.attention(
                rms_norm(hidden, self.norm_weight), layer, start, kv_cache
            )
            x = rms_norm(hidden, self.norm_weight)
            inner = functional.silu(self.linear(x, layer, "gate_proj")) * self.linear(
                x, layer, "up_proj"
            )
            hidden = hidden + self.linear(inner, layer, "down_proj")
        return rms_norm(hidden, self.norm_weight)

    @torch.inference_mode()
    def generate(self, tokens: Tensor, num_new_tokens: int) -> None:
        """Greedy decoding that never waits for the device, since it looks for no end token."""
        kv_cache: KvCache = {}
        start = 0
        for _ in range(num_new_tokens):
            last = self.hidden_states(tokens, start, kv_cache)[:, -1:]
            start += tokens.shape[1]
            tokens = functional.linear(last, self.lm_head).argmax(-1)

    def random_tokens(self, batch: int, length: int) -> Tensor:
        return torch.randint(self.vocab_size, (batch, length))


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps=1e-6)


def rotate_half(x: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


class SvfMatrix:
    """A matrix as random factors of an SVD, from which it is rebuilt for each set of logits."""

    def __init__(self, weight: Tensor) -> None:
        rank = min(weight.shape)
        self.u = random_matrix(weight.shape[0], rank)
        self.vt = random_matrix(rank, weight.shape[1], std=rank**-0.5)
        self.singular_values = torch.ones(rank)
        self.logits = torch.zeros(rank, requires_grad=True)

    def dense(self, logits: Tensor) -> Tensor:
        masked = self.singular_values * logits.sigmoid()
        scaled = (masked * (self.singular_values.sum() / masked.sum())).to(DTYPE)
        # Scaling the smaller factor is cheaper, in the backward pass too.
        if self.u.numel() < self.vt.numel():
            return (self.u * scaled) @ self.vt
        return self.u @ (scaled[:, None] * self.vt)


def svf_matrices(model: Decoder) -> dict[Module, SvfMatrix]:
    return {
        (layer, name): SvfMatrix(weight)
        for (layer, name), weight in model.weights.items()
        if name in MLP
    }


def training_step(parameters: list[Tensor], loss: Callable[[], Tensor]) -> Work:
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)

    def step() -> None:
        loss().backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def generation(model: Decoder, num_prompts: int) -> Work:
    prompts = model.random_tokens(num_prompts, 64)
    return lambda: model.generate(prompts, 64)


def lora_step(model: Decoder) -> Work:
    for module, weight in model.weights.items():
        out_features, in_features = weight.shape
        a = (torch.randn(8, in_features) * in_features**-0.5).requires_grad_()
        model.lora[module] = (a, torch.zeros(out_features, 8, requires_grad=True))
    tokens = model.random_tokens(8, 256)

    def loss() -> Tensor:
        logits = functional.linear(model.hidden_states(tokens[:, :-1]), model.lm_head)
        return functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())

    return training_step([factor for factors in model.lora.values() for factor in factors], loss)


def svf_step(model: Decoder) -> Work:
    """One forward pass serves all 8 samples of a prompt, and only the labels get logits."""
    matrices = svf_matrices(model)
    prompts, answers = model.random_tokens(16, 48), torch.randint(10, (16, 1))

    def loss() -> Tensor:
        model.replaced.clear()
        model.replaced.update({module: m.dense(m.logits) for module, m in matrices.items()})
        logits = functional.linear(model.hidden_states(prompts)[:, -1], model.lm_head[:10])
        log_probs = logits.float().log_softmax(-1)
        sampled = torch.multinomial(log_probs.detach().exp(), 8, replacement=True)
        rewards = torch.where(sampled == answers, 1.0, -1.0)
        baselines = (rewards.sum(1, keepdim=True) - rewards) / 7
        return -((rewards - baselines) * log_probs.gather(1, sampled)).mean()

    return training_step([matrix.logits for matrix in matrices.values()], loss)


def cem_candidate(model: Decoder) -> Work:
    """One candidate of a generation: its matrices are rebuilt, and it answers all prompts."""
    matrices = svf_matrices(model)
    experts = {module: torch.randn(3, len(m.logits)) * 0.2 for module, m in matrices.items()}
    prompts = model.random_tokens(10, 64)

    def answer() -> None:
        weights = torch.rand(3)
        for module, matrix in matrices.items():
            model.replaced[module] = matrix.dense(weights @ experts[module])
        model.generate(prompts, 16)

    return answer


WORKLOADS: dict[str, Callable[[Decoder], Work]] = {
    "generate-1": lambda model: generation(model, 1),
    "generate-32": lambda model: generation(model, 32),
    "lora-step": lora_step,
    "svf-step": svf_step,
    "cem-generation": cem_candidate,
}


def median_seconds(work: Work) -> float:
    """Time `work` as `temper bench` does, after one pass to warm up."""

    def seconds() -> float:
        started = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - started

    seconds()
    timings: list[float] = []
    while len(timings) < MAX_TIMINGS and sum(timings) < TIME_BUDGET_SECONDS:
        timings.append(seconds())
    return statistics.median(timings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a shape, as a model's config.json")
    parser.add_argument("device", type=int, help="the CUDA device; without any, the CPU is used")
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    arguments = parser.parse_args()

    device_name = "the CPU"
    if torch.cuda.is_available():
        torch.cuda.set_device(arguments.device)
        torch.set_default_device("cuda")
        device_name = torch.cuda.get_device_name()
    torch.manual_seed(0)
    model = Decoder(arguments.config)
    for workload in arguments.workloads:
        seconds = median_seconds(WORKLOADS[workload](model))
        if workload == "cem-generation":
            # The candidates are the same work one after another, so one stands for all.
            seconds *= CEM_POPULATION
        model.replaced.clear()
        model.lora.clear()
        peer = f"eager PyTorch {torch.__version__} in bf16 on {device_name}"
        print(json.dumps({"workload": workload, "seconds": seconds, "peer": peer}), flush=True)


if __name__ == "__main__":
    main()
