"""Time `lora-step` and `generate-32` in Temper and in `transformers`, for shapes of `temper bench`.

Both sides have random weights. Run it on an otherwise idle machine, and trust the ratios.
"""

import argparse
import json
import math
import time
from collections.abc import Callable, Iterator

import torch
from inputs import NEW_TOKENS, PROMPT_TOKENS, ROOT, built, run
from pytorch_peer import MAX_GRADIENT_NORM, with_lora
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

NUM_PROMPTS = 32
NUM_ROWS = 8
ROW_TOKENS = 256
# All eight rows at once would take more than 16 GB in the largest of these shapes.
ROWS_PER_PASS = 4

# A workload yields after each pass of the model, so that a slow one can be given up.
Workload = Callable[[PreTrainedModel], Iterator[None]]


def generate(model: PreTrainedModel) -> Iterator[None]:
    tokens = torch.randint(model.config.vocab_size, (NUM_PROMPTS, PROMPT_TOKENS))
    cache = None
    for _ in range(NEW_TOKENS):
        with torch.inference_mode():
            output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values
        yield


def lora_step(model: PreTrainedModel) -> Iterator[None]:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, fused=True)
    for rows in torch.randint(model.config.vocab_size, (NUM_ROWS, ROW_TOKENS)).split(ROWS_PER_PASS):
        loss = model(input_ids=rows, labels=rows, use_cache=False).loss
        yield
        loss.backward()
        yield
    torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
    optimizer.step()


WORKLOADS: dict[str, Workload] = {"generate-32": generate, "lora-step": lora_step}


def pytorch_seconds(shape: str, workload: str, dtype: torch.dtype, limit: float) -> float:
    """Returns infinity if the work takes more than `limit` seconds."""
    fields = json.loads((ROOT / f"src/bench/shapes/{shape}.json").read_text(encoding="utf-8"))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields), dtype=dtype).eval()
    model.requires_grad_(False)
    model(torch.zeros(1, 8, dtype=torch.long))
    if workload == "lora-step":
        model = with_lora(model, rank=8)
    started = time.perf_counter()
    for _ in WORKLOADS[workload](model):
        if time.perf_counter() - started > limit:
            return math.inf
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", metavar="SHAPE")
    parser.add_argument("--temper", help="the program to time (default: build it)")
    arguments = parser.parse_args()
    temper = arguments.temper or built("--bin", "temper")

    print("| Shape | Workload | Temper | Peak GB | PyTorch f32 | PyTorch bf16 | Speed-up |")
    print("|---|---|---|---|---|---|---|")
    for shape in arguments.shapes:
        for workload in WORKLOADS:
            outcome = run(temper, "bench", workload, "--shape", shape, "--json")
            own = json.loads(outcome.output)["seconds"]
            f32 = pytorch_seconds(shape, workload, torch.float32, math.inf)
            bf16 = pytorch_seconds(shape, workload, torch.bfloat16, limit=f32)
            cells = [f"`{shape}`", f"`{workload}`", f"{own:.1f}", f"{outcome.gigabytes:.1f}"]
            cells += [f"{f32:.1f}", "slower" if bf16 == math.inf else f"{bf16:.1f}"]
            print(f"| {' | '.join(cells)} | {min(f32, bf16) / own:.2f} |", flush=True)


if __name__ == "__main__":
    main()
