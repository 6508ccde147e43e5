"""Time one workload with PyTorch and `transformers` in bf16, as the peer for Temper's benchmarks.

Loads the model, warms up once, times three repeats and prints {"seconds": [...]}.
INPUT is a Temper config for svf-step, and JSONL rows of {"prompt": text} for generate-N.
"""

import argparse
import json
import random
import time
import tomllib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKLOADS = ("svf-step", "generate-32", "generate-1")
REPEATS = 3
PROMPT_TOKENS = 64
NEW_TOKENS = 64
MAX_GRADIENT_NORM = 1e-3

Work = Callable[[], object]


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def load_tokenizer(source: str) -> PreTrainedTokenizerFast:
    """Follow tokenizer.json as Temper does; AutoTokenizer may replace its pre-tokenizer."""
    return PreTrainedTokenizerFast.from_pretrained(source)


def load_model(source: str) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.bfloat16, attn_implementation="sdpa"
    ).requires_grad_(False)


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


def svf_step(config_path: Path) -> Work:
    """One REINFORCE step on a choice task, with SVF on every MLP matrix.

    This is PyTorch's best case: a label's first token stands for the label, so all the samples
    for a prompt come from the logits at one position of one forward pass.
    """
    config = tomllib.loads(config_path.read_text(encoding="utf-8"))
    source, task, train = config["model"]["source"], config["task"], config["train"]
    torch.manual_seed(config["seed"])
    tokenizer, model = load_tokenizer(source), load_model(source)

    rows = read_rows(config_path.parent / task["train"])
    labels = sorted({row[task["target"]] for row in rows})
    first_tokens = [tokenizer.encode(label, add_special_tokens=False)[0] for label in labels]
    if len(set(first_tokens)) < len(labels):
        raise SystemExit("svf-step needs labels that start with different tokens")
    label_head = model.lm_head.weight[first_tokens]

    def encode(row: dict[str, str]) -> Tensor:
        chat = [
            {"role": "system", "content": task["system"]},
            {"role": "user", "content": row[task["input"]]},
        ]
        encoding = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        return torch.tensor(encoding["input_ids"])

    # Drawn and tokenised ahead, to keep that out of the timings.
    rng = random.Random(config["seed"])
    batches = [
        [(encode(row), labels.index(row[task["target"]])) for row in batch]
        for batch in (rng.sample(rows, train["batch_size"]) for _ in range(1 + REPEATS))
    ]

    decoder = model.model
    matrices = {
        name: SvfMatrix(weight) for name, weight in decoder.named_parameters() if ".mlp." in name
    }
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


def generate(prompts_path: Path, count: int) -> Work:
    """Greedy decoding of one batch, in a bare loop that skips `generate`'s bookkeeping."""
    tokenizer = load_tokenizer(MODEL)
    prompts = [tokenizer.encode(row["prompt"]) for row in read_rows(prompts_path)]
    if [len(prompt) for prompt in prompts] != [PROMPT_TOKENS] * count:
        raise SystemExit(f"generate-{count} needs {count} rows of exactly {PROMPT_TOKENS} tokens")
    model = load_model(MODEL)

    @torch.inference_mode()
    def decode() -> Tensor:
        tokens, cache, new_tokens = torch.tensor(prompts), None, []
        for _ in range(NEW_TOKENS):
            output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values
            new_tokens.append(tokens)
        return torch.cat(new_tokens, dim=1)

    return decode


def prompt_count(workload: str) -> int:
    """The N of generate-N."""
    return int(workload.removeprefix("generate-"))


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("input", type=Path, metavar="INPUT")
    arguments = parser.parse_args()

    if arguments.workload == "svf-step":
        work = svf_step(arguments.input)
    else:
        work = generate(arguments.input, prompt_count(arguments.workload))
    work()
    print(json.dumps({"seconds": [seconds(work) for _ in range(REPEATS)]}))


if __name__ == "__main__":
    main()
