"""Write experts for the tiny llama model in the layouts of the Transformer² reference code.

They go to tests/reference/, where the import tests read them. Logit i of matrix j of expert k is
((i + 3 j + 5 k) mod 16 - 8) / 8, which bf16 holds exactly.
"""

from pathlib import Path

import torch
from torch import Tensor, nn

OUT = Path(__file__).resolve().parent.parent / "tests" / "reference"
RANK = 40
NAMES = [
    f"model.layers.{layer}.mlp.{part}_proj.weight"
    for layer in range(2)
    for part in ("gate", "up", "down")
]


def logits(matrix: int, expert: int = 0) -> Tensor:
    return (((torch.arange(RANK) + 3 * matrix + 5 * expert) % 16 - 8) / 8).bfloat16()


def main() -> None:
    listed = nn.ParameterList(logits(matrix) for matrix in range(len(NAMES)))
    policy = nn.ModuleDict({"learnable_params_module_list": listed})
    torch.save(policy.state_dict(), OUT / "policy_params.pt")

    named = {name: nn.Parameter(logits(matrix)) for matrix, name in enumerate(NAMES)}
    torch.save(named, OUT / "learnable_params.pt")

    combination = {
        f"weights_{expert}_k_{name.replace('.', '_')}": logits(matrix, expert)
        for expert in range(2)
        for matrix, name in enumerate(NAMES)
    }
    # The first two matrices take expert 0, and the rest expert 1.
    first = (torch.arange(len(NAMES)) < 2).float()
    combination["adaptive_weights"] = torch.stack([first, 1 - first])
    torch.save(combination, OUT / "combination.pt")


if __name__ == "__main__":
    main()
