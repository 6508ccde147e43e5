"""Supervised tuning and scoring in plain PyTorch, as the yardstick for Temper's."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast, get_cosine_schedule_with_warmup

Messages = list[dict[str, Any]]
# A row's tokens, and its labels with IGNORED where nothing is trained.
Sample = tuple[list[int], list[int]]

IGNORED = -100
STEPS = 20
WARMUP_STEPS = 3
WEIGHT_DECAY = 0.1
BETAS = (0.9, 0.95)
# The same settings in Temper's words.
TRAIN_KEYS = {
    "steps": STEPS,
    "warmup_steps": WARMUP_STEPS,
    "schedule": "cosine",
    "weight_decay": WEIGHT_DECAY,
    "betas": list(BETAS),
}


def chat_ids(tokenizer: PreTrainedTokenizerFast, messages: Messages, **options: Any) -> list[int]:  # noqa: ANN401
    return list(tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"])


def labelled(tokenizer: PreTrainedTokenizerFast, messages: Messages, ends: Sequence[int]) -> Sample:
    """Train each reply from the end of its prompt to its first end token."""
    tokens = chat_ids(tokenizer, messages)
    labels = [IGNORED] * len(tokens)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(chat_ids(tokenizer, messages[:index], add_generation_prompt=True))
            stop = 1 + next(at for at in range(start, len(tokens)) if tokens[at] in ends)
            labels[start:stop] = tokens[start:stop]
    return tokens, labels


def tune(model: PreTrainedModel, batches: Sequence[Sequence[Sample]], rate: float) -> list[float]:
    """Take one step on each padded batch, and return the losses."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in trained if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimiser = torch.optim.AdamW(groups, lr=rate, betas=BETAS)
    schedule = get_cosine_schedule_with_warmup(optimiser, WARMUP_STEPS, STEPS)
    losses = []
    for batch in batches:
        longest = max(len(tokens) for tokens, _ in batch)
        inputs = torch.tensor([tokens + [0] * (longest - len(tokens)) for tokens, _ in batch])
        labels = torch.tensor([row + [IGNORED] * (longest - len(row)) for _, row in batch])
        loss = model(input_ids=inputs, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def logprobs(model: PreTrainedModel, tokens: list[int]) -> list[float]:
    """Of each token after the first."""
    ids = torch.tensor([tokens])
    table = model(input_ids=ids).logits[0, :-1].float().log_softmax(-1)
    return table.gather(1, ids[0, 1:, None])[:, 0].tolist()
