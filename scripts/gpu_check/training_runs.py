"""Three steps of every method and of column physics, and the values that they log."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from commands import Outcome, run

NUM_STEPS = 3
F32_TOLERANCE = 1e-3
# A GPU rounds its activations to bf16, which has 8 bits, and the stored runs did not.
BF16_TOLERANCE = 5e-2
# Tensor cores may round the network's f32 products to TF32.
PHYSICS_TOLERANCE = 1e-2

LANGUAGE_CONFIG = """
task = { train = "rows.jsonl", validation = "rows.jsonl" }
train.learning_rate = 0.003
"""
PHYSICS_CONFIG = """
data = { train = "synthetic", window = 4, stride = 50 }
model.hidden = 8
train = { init = "zeros", window_growth_steps = 0, learning_rate = 0.01 }
eval = { leads = 2, long_run = 4 }
"""
# The products of this model are large enough for tensor cores, unlike those of the tiny models.
WIDE_MODEL = {
    "model_type": "qwen3",
    "vocab_size": 304,
    "hidden_size": 264,
    "intermediate_size": 520,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 72,
    "initializer_range": 0.05,
    "eos_token_id": 5,
}
WIDE_CONFIG = """
model = { source = "wide", init = "random" }
task = { kind = "text", train = "texts.jsonl", validation = "rows.jsonl" }
train = { learning_rate = 0.003, generate_rows = 0 }
"""

# The supervised runs and the searches are scored by likelihood, which rounding moves only a little.
SUPERVISED = ["method.kind=supervised", "train.metric=loss"]
SEARCH = ["method.population=10", "method.fitness=likelihood"]
METHODS = {
    "reinforce": ["method.kind=reinforce", "method.kl=0.1"],
    "supervised svf": [*SUPERVISED, "adapter.kind=svf"],
    "supervised lora": [*SUPERVISED, "adapter.kind=lora", "adapter.dropout=0.1"],
    "supervised full": [*SUPERVISED, "adapter.kind=full"],
    "esft": [*SUPERVISED, "adapter.kind=experts"],
    "ilql": ["method.kind=ilql", "task.reward=rating", "method.head_size=8"],
    "random shooting": ["method.kind=random_shooting", *SEARCH],
    "cem": ["method.kind=cem", *SEARCH],
    "es": ["method.kind=es", *SEARCH],
}

# For each logged quantity, its value at each step.
Curves = dict[str, list[float]]


@dataclass(frozen=True)
class TrainingRun:
    name: str
    command: list[object]
    tolerance: float


def copy_with_dense_routing(model: Path, folder: Path) -> Path:
    """Copy a sparse model, and send every token to all its experts.

    Rounding to bf16 can change which experts win a near tie, and the loss then jumps. The runs in
    f32 check the routing.
    """
    copy = Path(shutil.copytree(model, folder / "dense-routing", copy_function=shutil.copyfile))
    config = json.loads((copy / "config.json").read_text(encoding="utf-8"))
    config["num_experts_per_tok"] = config["num_experts"]
    (copy / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return copy


def write_inputs(folder: Path, models: Path) -> list[TrainingRun]:
    """Write the configs and the rows to `folder`, and return the runs on them."""

    def write(name: str, text: str) -> Path:
        (folder / name).write_text(text, encoding="utf-8")
        return folder / name

    labels = ["yes", "no", "yes", "no"]
    rows = [{"text": f"row {i}", "label": label, "rating": i % 3} for i, label in enumerate(labels)]
    write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    texts = [" ".join(str((row + 2) * word**2 % 97) for word in range(1, 50)) for row in range(2)]
    write("texts.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in texts))
    (folder / "wide").mkdir()
    write("wide/config.json", json.dumps(WIDE_MODEL))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(models / "llama" / name, folder / "wide")

    def train(config: Path, *overrides: str) -> list[object]:
        keys = [f"train.steps={NUM_STEPS}", "train.eval_every=1", *overrides]
        return ["train", config, *(f"--set={key}" for key in keys)]

    runs = []
    language = write("language.toml", LANGUAGE_CONFIG)
    sparse = {"f32": models / "olmoe", "bf16": copy_with_dense_routing(models / "olmoe", folder)}
    for precision, tolerance in [("f32", F32_TOLERANCE), ("bf16", BF16_TOLERANCE)]:
        for method, keys in METHODS.items():
            model = json.dumps(str(sparse[precision] if method == "esft" else models / "llama"))
            command = train(
                language, f"model.source={model}", f"model.precision={precision}", *keys
            )
            runs.append(TrainingRun(f"{method} in {precision}", command, tolerance))
    wide = write("wide.toml", WIDE_CONFIG)
    for adapter, precision in [
        ("lora", "bf16"),
        ("svf", "bf16"),
        ("lora", "int8"),
        ("svf", "int4"),
    ]:
        command = train(wide, f"adapter.kind={adapter}", f"model.precision={precision}")
        runs.append(TrainingRun(f"wide {adapter} in {precision}", command, BF16_TOLERANCE))
    physics = ["physics", *train(write("physics.toml", PHYSICS_CONFIG))]
    return [*runs, TrainingRun("column physics", physics, PHYSICS_TOLERANCE)]


def train(
    temper: list[object], training: TrainingRun, out: Path, deadline: float
) -> tuple[Outcome, Curves]:
    """Run `training` with the command `temper`, and return the curves that it has logged."""
    # The runs share a new cache, so they compute their decompositions and leave the user's alone.
    env = {"TEMPER_CACHE": str(out.parent / "cache")}
    outcome = run([*temper, *training.command, "--out", out], deadline, env)
    curves: Curves = {}
    if outcome.problem:
        return outcome, curves
    for line in (out / "metrics.jsonl").read_text(encoding="utf-8").splitlines():
        logged = json.loads(line)
        if "split" in logged:
            values = {"validation": logged["score"]}
        elif "fitness" in logged:
            values = {"fitness": logged["fitness"]["mean"]}
        else:
            values = {"loss": logged["loss"], "grad_norm": logged["grad_norm"]}
        for name, value in values.items():
            curves.setdefault(name, []).append(value)
    return outcome, curves


def relative_error(found: Curves, expected: Curves) -> float:
    """The largest difference in any curve, as a share of that curve's largest magnitude."""
    largest = 0.0
    for name, curve in expected.items():
        values = found.get(name, [])
        # A value that is not finite is logged as null.
        if len(values) != len(curve) or None in values:
            return float("inf")
        difference = max(abs(value - stored) for value, stored in zip(values, curve, strict=True))
        # An accuracy may be 0 throughout.
        largest = max(largest, difference / (max(map(abs, curve)) or 1.0))
    return largest
