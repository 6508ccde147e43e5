"""Write PyTorch's distillation loss and clipped loss, with their gradients, for the tests.

The policy is the tiny Llama under the SVF adapter that is stored with it, and the replies are
parts of the tokens that are stored there.
"""

import torch
from make_tiny_models import load_model, prefix_logits, projections, svf_weight, total_kl
from make_tuning_reference import OUT, ROOT
from safetensors.torch import load_file, save_file
from torch import Tensor

# The teacher has another width, and caps its logits.
TEACHER = "gemma2"
PROMPT_LENGTH = 10
# Where each reply to the one prompt starts and stops among the stored tokens.
REPLIES = [(10, 24), (24, 31), (31, 40)]
ADVANTAGES = [1.0, -0.5, -1.5]
CLIP_LOW = 0.1
CLIP_HIGH = 0.15
# The replies were sampled under the adapter's logits times this.
OLD_SCALE = 0.5


def main() -> None:
    model = load_model(ROOT / "models" / "llama", torch.float64).requires_grad_(False)
    teacher = load_model(ROOT / "models" / TEACHER, torch.float64).requires_grad_(False)
    stored = load_file(ROOT / "models" / "llama" / "expected.safetensors")
    tokens = stored["tokens"].long()
    sequences = [torch.cat([tokens[:PROMPT_LENGTH], tokens[start:stop]]) for start, stop in REPLIES]
    matrices = projections(model)
    z = {name: stored[f"z.{name}"].double().requires_grad_() for name in matrices}

    def at_replies(logits: list[Tensor]) -> Tensor:
        """The log-probabilities before each token of each reply, [tokens, vocab_size]."""
        return torch.cat([rows[PROMPT_LENGTH - 1 :] for rows in logits]).log_softmax(-1)

    def policy_at(scale: float) -> Tensor:
        adapted = {name: svf_weight(matrices[name], scale * z[name]) for name in matrices}
        return at_replies([prefix_logits(model, adapted, sequence) for sequence in sequences])

    policy = policy_at(1.0)
    taught = at_replies([teacher(sequence[None]).logits[0, :-1].double() for sequence in sequences])

    targets = torch.cat([sequence[PROMPT_LENGTH:] for sequence in sequences])[:, None]
    ratios = (policy - policy_at(OLD_SCALE).detach()).gather(1, targets)[:, 0].exp()
    lengths = torch.tensor([stop - start for start, stop in REPLIES])
    advantages = torch.tensor(ADVANTAGES).repeat_interleave(lengths)
    clipped = ratios.clamp(1 - CLIP_LOW, 1 + CLIP_HIGH) * advantages
    is_clipped = clipped < ratios * advantages
    assert is_clipped[advantages > 0].any(), "no token reaches the upper bound"
    assert is_clipped[advantages < 0].any(), "no token reaches the lower bound"

    losses = {
        "distill.policy_base": total_kl(policy, taught) / len(policy),
        "distill.base_policy": total_kl(taught, policy) / len(policy),
        "clipped": -torch.minimum(ratios * advantages, clipped).sum() / len(REPLIES),
    }
    results = {"clipped.share": is_clipped.double().mean()[None]}
    for key, loss in losses.items():
        results[f"{key}.loss"] = loss[None]
        for name, gradient in torch.autograd.grad(loss, z, retain_graph=True).items():
            results[f"{key}.grad.{name}"] = gradient
    in_f32 = {key: value.detach().float() for key, value in results.items()}
    save_file(in_f32, OUT / "objectives.safetensors")
    print({key: value.item() for key, value in in_f32.items() if value.numel() == 1})


if __name__ == "__main__":
    main()
