"""Write the losses of ten steps of TRL's DPOTrainer on the tiny Llama, for the tests."""

import json
import tempfile
from typing import Any

from make_tuning_reference import OUT, ROOT, load
from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer

from datasets import Dataset

STEPS = 10
BETA = 0.2
RATES = {"full": 5e-5, "lora": 3e-4}
# TRL also scores what a template writes after a reply's end token, which no model generates.
# This template writes nothing there.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>\\n' + message['content'] + '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
PAIRS: list[dict[str, Any]] = [
    {"prompt": ["Is the steel hot?"], "chosen": "Yes, it rests in the oil.", "rejected": "No."},
    {
        "prompt": ["How many tables?", "There are 12.", "And chairs?"],
        "chosen": "120, in the café.",
        "rejected": "120, or none at all.",
    },
    {"prompt": ["Is the world turning?"], "chosen": "Still.", "rejected": "The smith stops it."},
]


def conversational(pair: dict[str, Any]) -> dict[str, Any]:
    roles = ["user", "assistant"]
    return {
        "prompt": [
            {"role": roles[index % 2], "content": text} for index, text in enumerate(pair["prompt"])
        ],
        "chosen": [{"role": "assistant", "content": pair["chosen"]}],
        "rejected": [{"role": "assistant", "content": pair["rejected"]}],
    }


def train(model: PreTrainedModel | PeftModel, rate: float) -> dict[str, list[float]]:
    """Take each step on all the pairs, with the base model as the reference."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(ROOT / "models" / "llama")
    tokenizer.chat_template = TEMPLATE
    with tempfile.TemporaryDirectory() as folder:
        config = DPOConfig(
            output_dir=folder,
            beta=BETA,
            learning_rate=rate,
            lr_scheduler_type="constant",
            max_steps=STEPS,
            per_device_train_batch_size=len(PAIRS),
            logging_steps=1,
            bf16=False,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
        )
        trainer = DPOTrainer(
            model,
            ref_model=load("llama"),
            args=config,
            train_dataset=Dataset.from_list([conversational(pair) for pair in PAIRS]),
            processing_class=tokenizer,
        )
        trainer.train()
    steps = trainer.state.log_history[:STEPS]
    names = {"loss": "loss", "reward_chosen": "rewards/chosen", "reward_margin": "rewards/margins"}
    return {ours: [step[theirs] for step in steps] for ours, theirs in names.items()}


def main() -> None:
    lora = PeftModel.from_pretrained(load("llama"), OUT / "peft-plain", is_trainable=True)
    reference = {
        "template": TEMPLATE,
        "pairs": [conversational(pair) for pair in PAIRS],
        "beta": BETA,
        "rates": RATES,
        "full": train(load("llama"), RATES["full"]),
        "lora": train(lora, RATES["lora"]),
    }
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in reference.items())
    (OUT / "dpo.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
