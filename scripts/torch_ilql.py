"""ILQL in plain PyTorch, as the yardstick for Temper's."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerFast

TAU = 0.7
GAMMA = 0.99


class Trajectory(NamedTuple):
    tokens: list[int]
    # The positions of the tokens that the policy wrote.
    actions: list[int]
    total: float


def random_heads(model: PreTrainedModel, q_heads: int = 2) -> nn.ModuleDict:
    """Under trlX's names and with its sizes. No head is like another."""
    hidden, vocabulary = model.config.hidden_size, model.config.vocab_size

    def head(outputs: int) -> nn.Sequential:
        layers = [nn.Linear(hidden, 2 * hidden), nn.ReLU(), nn.Linear(2 * hidden, outputs)]
        return nn.Sequential(*layers)

    groups = {
        name: nn.ModuleList(head(vocabulary) for _ in range(q_heads))
        for name in ("q_heads", "target_q_heads")
    }
    return nn.ModuleDict({"v_head": head(1), **groups})


def states(model: PreTrainedModel, tokens: list[int]) -> tuple[Tensor, Tensor]:
    """The final hidden states and the logits."""
    hidden = model.base_model(torch.tensor([tokens])).last_hidden_state[0]
    return hidden, model.get_output_embeddings()(hidden)


def lowest_target(heads: nn.ModuleDict, hidden: Tensor) -> Tensor:
    return torch.stack([head(hidden) for head in heads["target_q_heads"]]).amin(0).detach()


def losses(
    model: PreTrainedModel, heads: nn.ModuleDict, batch: Sequence[Trajectory], awac_beta: float
) -> dict[str, Tensor]:
    """The four terms, one trajectory at a time and with every Q value written out."""
    terms: dict[str, list[Tensor]] = {"q": [], "v": [], "cql": [], "awac": []}
    for tokens, actions, total in batch:
        hidden, logits = (rows[[at - 1 for at in actions]] for rows in states(model, tokens))
        rows, taken = torch.arange(len(actions)), torch.tensor([tokens[at] for at in actions])
        v = heads["v_head"](hidden)[:, 0]
        wanted = torch.cat([GAMMA * v[1:].detach(), v.new_tensor([total])])
        advantage = lowest_target(heads, hidden)[rows, taken] - v
        terms["v"].append(torch.where(advantage >= 0, TAU, 1 - TAU) * advantage**2)
        for head in heads["q_heads"]:
            q = head(hidden)
            terms["q"].append((q[rows, taken] - wanted) ** 2)
            terms["cql"].append(q.logsumexp(1) - q[rows, taken])
        weight = (awac_beta * advantage.detach()).exp()
        terms["awac"].append(-weight * logits.log_softmax(1)[rows, taken])
    count = sum(len(trajectory.actions) for trajectory in batch)
    return {name: torch.cat(parts).sum() / count for name, parts in terms.items()}


@torch.no_grad()
def steered(
    model: PreTrainedModel, heads: nn.ModuleDict, prompt: list[int], beta: float, count: int
) -> list[int]:
    """Greedy tokens by log p + beta (Q - V), without a cache."""
    tokens = list(prompt)
    for _ in range(count):
        hidden, logits = (rows[-1] for rows in states(model, tokens))
        advantage = lowest_target(heads, hidden) - heads["v_head"](hidden)
        tokens.append(int((logits.log_softmax(0) + beta * advantage).argmax()))
        if tokens[-1] == model.config.eos_token_id:
            break
    return tokens[len(prompt) :]


def save_as_trlx(
    folder: Path, model: PreTrainedModel, heads: nn.ModuleDict, tokenizer: PreTrainedTokenizerFast
) -> None:
    folder.mkdir(parents=True)
    tensors = model.state_dict(prefix="base_model.") | heads.state_dict(prefix="ilql_heads.")
    torch.save(tensors, folder / "pytorch_model.bin")
    model.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
