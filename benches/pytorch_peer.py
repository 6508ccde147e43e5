"""Time one workload with PyTorch, `transformers` and PEFT, as the peer for Temper's benchmarks.

It takes the arguments of workloads.rs, and like it prints {"seconds": [...]}.
"""

import argparse
import json
import os
import random
import time
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from inputs import MODEL, PROMPT_TOKENS, Config, load_tokenizer, read_rows
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedModel

PRECISIONS = {"bf16": torch.bfloat16, "f32": torch.float32}
MAX_GRADIENT_NORM = 1.0
# Work that takes longer gains nothing from a warm-up, and is timed only once.
LONG_SECONDS = 20

Work = Callable[[], object]


class SvfMatrix:
    """A frozen matrix as its SVD, with a trainable logit for each singular value."""

    def __init__(self, weight: Tensor) -> None:
        u, self.s, vt = torch.linalg.svd(weight.float(), full_matrices=False)
        self.u = u.to(weight.dtype).contiguous()
        self.vt = vt.to(weight.dtype).contiguous()
        self.z = (0.1 + 0.01 * torch.randn_like(self.s)).requires_grad_()

    def dense(self) -> Tensor:
        masked = self.s * self.z.sigmoid()
        scaled = (masked * (self.s.sum() / masked.sum())).to(self.u.dtype)
        # Scaling the smaller factor is cheaper, in the backward pass too.
        if self.u.numel() < self.vt.numel():
            return (self.u * scaled) @ self.vt
        return self.u @ (scaled[:, None] * self.vt)


def reinforce_loss(logits: Tensor, answers: Tensor, samples: int) -> Tensor:
    """Sample labels for each prompt, reward them ±1, and subtract the other samples' mean."""
    logprobs = logits.float().log_softmax(-1)
    drawn = torch.multinomial(logprobs.detach().exp(), samples, replacement=True)
    rewards = torch.where(drawn == answers[:, None], 1.0, -1.0)
    baselines = (rewards.sum(1, keepdim=True) - rewards) / (samples - 1)
    return -((rewards - baselines) * logprobs.gather(1, drawn)).mean()


def mlp_matrices(model: PreTrainedModel) -> dict[str, SvfMatrix]:
    weights = model.model.named_parameters()
    return {name: SvfMatrix(weight) for name, weight in weights if ".mlp." in name}


def svf_step(model: PreTrainedModel, config: Config, repeats: int) -> Work:
    """One REINFORCE step on a choice task, with SVF on every MLP matrix.

    This is PyTorch's best case: a label's first token stands for the label, so all the samples
    for a prompt come from the logits at one position of one forward pass.
    """
    task, train, tokenizer = config["task"], config["train"], load_tokenizer()
    rows = read_rows(Path(task["train"]))
    labels = sorted({row["label"] for row in rows})
    first_tokens = [tokenizer.encode(label, add_special_tokens=False)[0] for label in labels]
    if len(set(first_tokens)) < len(labels):
        raise SystemExit("svf-step needs labels that start with different tokens")
    label_head = model.lm_head.weight[first_tokens]

    def encode(row: dict[str, str]) -> Tensor:
        chat = [
            {"role": "system", "content": task["system"]},
            {"role": "user", "content": row["text"]},
        ]
        encoding = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        return torch.tensor(encoding["input_ids"])

    # Drawn and tokenised ahead, to keep that out of the timings.
    rng = random.Random(0)
    batches = [
        [(encode(row), labels.index(row["label"])) for row in batch]
        for batch in (rng.sample(rows, train["batch_size"]) for _ in range(1 + repeats))
    ]

    decoder, matrices = model.model, mlp_matrices(model)
    parameters = [matrix.z for matrix in matrices.values()]
    optimizer = torch.optim.Adam(parameters, lr=train["learning_rate"], fused=True)

    def step() -> Tensor:
        prompts, answers = zip(*batches.pop(0), strict=True)
        # Causal attention never sees padding on the right, so sdpa can run without a mask.
        tokens = pad_sequence(list(prompts), batch_first=True)
        weights = {name: matrix.dense() for name, matrix in matrices.items()}
        output = torch.func.functional_call(decoder, weights, tokens, {"use_cache": False})
        ends = [len(prompt) - 1 for prompt in prompts]
        logits = output.last_hidden_state[torch.arange(len(ends)), ends] @ label_head.T
        loss = reinforce_loss(logits, torch.tensor(answers), config["method"]["samples"])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def with_lora(model: PreTrainedModel, rank: int) -> PreTrainedModel:
    return get_peft_model(
        model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    )


class SeparateExperts(torch.nn.Module):  # type: ignore[misc]
    """The expert loop of `transformers`, over matrices that can be frozen one by one.

    With all experts in one tensor, the frozen ones would get gradients and optimiser state too.
    """

    def __init__(self, fused: torch.nn.Module, trained: list[int]) -> None:
        super().__init__()
        self.gate_up, self.down = (
            torch.nn.ParameterList(
                torch.nn.Parameter(matrix, requires_grad=expert in trained)
                for expert, matrix in enumerate(whole)
            )
            for whole in (fused.gate_up_proj, fused.down_proj)
        )

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        out = torch.zeros_like(hidden)
        for expert in chosen.unique().tolist():
            rows, slots = torch.where(chosen == expert)
            gate, up = (hidden[rows] @ self.gate_up[expert].T).chunk(2, -1)
            result = (torch.nn.functional.silu(gate) * up) @ self.down[expert].T
            out.index_add_(0, rows, result * weights[rows, slots, None].to(result.dtype))
        return out


def with_experts(model: PreTrainedModel, selection: Path) -> PreTrainedModel:
    for layer, trained in json.loads(selection.read_text(encoding="utf-8"))["experts"].items():
        block = model.model.layers[int(layer)].block_sparse_moe
        block.experts = SeparateExperts(block.experts, trained)
    return model


def supervised_step(model: PreTrainedModel, config: Config) -> Work:
    """For the parameters that are not frozen."""
    tokenizer, train = load_tokenizer(model.config.name_or_path), config["train"]
    rows = read_rows(Path(config["task"]["train"]))
    tokens = torch.tensor(
        [[*tokenizer.encode(row["text"]), tokenizer.eos_token_id] for row in rows]
    )
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(
        parameters, lr=train["learning_rate"], weight_decay=train["weight_decay"], fused=True
    )

    def step() -> None:
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()

    return step


def read_prompts(path: Path, column: str, model: str = MODEL) -> Tensor:
    tokenizer = load_tokenizer(model)
    prompts = torch.tensor([tokenizer.encode(row[column]) for row in read_rows(path)])
    assert prompts.shape[1] == PROMPT_TOKENS
    return prompts


@torch.inference_mode()
def decode(model: PreTrainedModel, tokens: Tensor, count: int) -> None:
    """Greedy decoding of one batch, in a bare loop that skips `generate`'s bookkeeping."""
    cache = None
    for _ in range(count):
        output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        tokens, cache = output.logits.argmax(-1), output.past_key_values


def cem_candidate(model: PreTrainedModel, config: Config) -> Work:
    """One candidate of a generation: its dense weights are rebuilt, and it answers all prompts."""
    prompts, matrices = read_prompts(Path(config["task"]["train"]), "text"), mlp_matrices(model)
    experts = [
        load_file(Path(folder) / "adapter.safetensors") for folder in config["adapter"]["experts"]
    ]

    @torch.no_grad()
    def answer() -> None:
        shares = torch.rand(len(experts))
        for name, matrix in matrices.items():
            matrix.z = shares @ torch.stack(
                [expert[f"model.{name.removesuffix('.weight')}"] for expert in experts]
            )
            model.model.get_parameter(name).copy_(matrix.dense())
        decode(model, prompts, config["task"]["max_new_tokens"])

    return answer


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    if torch.get_default_device().type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a Temper config, or rows of prompts")
    parser.add_argument("precision", choices=PRECISIONS)
    parser.add_argument("repeats", type=int)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.set_default_device(os.getenv("BENCH_TORCH_DEVICE", "cpu"))
    text, is_config = arguments.file.read_text(encoding="utf-8"), arguments.file.suffix == ".toml"
    config = tomllib.loads(text) if is_config else json.loads(text.splitlines()[0])
    name = config.get("model", {}).get("source", MODEL) if is_config else config["model"]
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=PRECISIONS[arguments.precision], attn_implementation="sdpa"
    )
    model.requires_grad_(False)
    work: Work
    times = 1
    if not is_config:
        prompts = read_prompts(arguments.file, "prompt", name)
        work = partial(decode, model, prompts, config["new_tokens"])
    elif "experts" in config["adapter"]:
        # The candidates are the same work one after another, so one stands for all.
        work, times = cem_candidate(model, config), config["method"]["population"]
    elif config["adapter"]["kind"] == "lora":
        work = supervised_step(with_lora(model, config["adapter"]["rank"]), config)
    elif config["adapter"]["kind"] == "experts":
        work = supervised_step(with_experts(model, Path(config["adapter"]["selection"])), config)
    else:
        work = svf_step(model, config, arguments.repeats)
    first = seconds(work)
    timed = [first] if first > LONG_SECONDS else [seconds(work) for _ in range(arguments.repeats)]
    print(json.dumps({"seconds": [times * each for each in timed]}))


if __name__ == "__main__":
    main()
