"""Record what `transformers` computes with SmolLM2, for the tests that run the real model.

Writes tests/reference/smollm2.json: log-probabilities of some texts and greedy replies to some
prompts, both in f32, and the mean error that bf16 adds to those log-probabilities.
"""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = Path(__file__).resolve().parent.parent / "tests" / "reference" / "smollm2.json"
MAX_NEW_TOKENS = 48

CODE = '''\
def running_mean(values: list[float]) -> list[float]:
    """The mean of each prefix."""
    total, means = 0.0, []
    for count, value in enumerate(values, start=1):
        total += value
        means.append(total / count)
    return means
'''

STORY = """\
The ferry to the island ran twice a day in summer and only when the weather allowed in winter. \
Marit had worked on it for nineteen years, first selling tickets, then handling the ropes, and \
finally at the wheel. She knew where the sandbank had been when she started and where it had crept \
since, and she trusted the colour of the water more than the chart, which had last been corrected \
before she was born.

One morning in February the harbour office sent a young engineer to measure the channel. He \
brought three cases of instruments, a laptop that disliked the cold, and no gloves. For a week he \
rode back and forth, lowering a sensor over the side and writing down numbers, while Marit steered \
the same crooked line that she always steered. On the fourth day he asked why she swung so far \
north after the second buoy, since the chart showed six metres of water straight ahead. She said \
that the gulls stood there at low tide, and that she had never known a gull with legs six metres \
long.

His report came out in the spring. It ran to eighty pages and concluded that the bank had moved \
about two hundred metres to the east, that the buoys should follow it, and that the safest course \
was, to within a boat's length, the one that the ferry already took. The council thanked him and \
put the matter off until the next budget. Marit read the summary, cut out the map, and taped it \
beside the compass, where the sun slowly bleached it white.

Years later, when she was training her replacement, she found that she could explain very little \
of what she did. She would say that the current felt heavy, or that the wind was about to change \
its mind, and the apprentice would nod politely and look at the screen. So she stopped explaining. \
She gave him the wheel, stood behind him with a mug of coffee, and said only "good" or "not so \
good" after each crossing. By the end of the second winter he was swinging north after the second \
buoy, and when a passenger asked him why, he said that he was not sure, but it seemed right."""

TEXTS = [
    "Steel that is quenched comes out hard and brittle, so the smith warms it again, gently.",
    CODE,
    'fn main() {\n\tlet words = vec!["one", "two"];\r\n\tprintln!("{}", words.join(", "));\n}',
    "item      qty   price\nbolts     120    0.35\nwashers  4096    0.02\n\n1,234.50 +   17 = ?",
    "Über Nacht fiel Schnee. À midi, la forêt était déjà silencieuse. ¿Quién abrió la señal?",
    "今日は雨なので、家で本を読みます。Завтра будет солнце. غدا يوم جديد",
    "Launch day 🚀🎉! The whole family 👩‍👩‍👧 came, and it's 25 °C… we'll need ½ a melon 🍉",
    "<|im_start|>user\nIs ice lighter than water?<|im_end|>\n<|im_start|>assistant\nYes.<|im_end|>",
    STORY,
]

PROMPTS = [
    "What is the capital of Portugal?",
    "Explain in two sentences why leaves are green.",
    "Write a Python function that reverses a string.",
    "A crate holds 12 bottles. How many bottles are in 7 crates?",
    "Translate into French: The café opens at nine.",
    "Good morning! 👋",
]


def logprobs(model: PreTrainedModel, token_ids: list[int]) -> Tensor:
    """The log-probability of every token after the first, normalised in f32."""
    tokens = torch.tensor(token_ids)
    logits = model(tokens[None]).logits[0, :-1].float()
    return logits.log_softmax(-1).gather(1, tokens[1:, None]).squeeze(1)


def generation(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, prompt: str
) -> dict[str, Any]:
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    prompt_ids = inputs["input_ids"][0].tolist()
    output = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_NEW_TOKENS)
    token_ids = output[0, len(prompt_ids) :].tolist()
    return {
        "prompt": prompt,
        "prompt_ids": prompt_ids,
        "token_ids": token_ids,
        "text": tokenizer.decode(token_ids, skip_special_tokens=True),
    }


def to_json(reference: dict[str, Any]) -> str:
    """JSON with one line for each text or prompt, so that diffs stay readable."""

    def field(value: object) -> str:
        if isinstance(value, list):
            return "[\n" + ",\n".join(f"    {field(row)}" for row in value) + "\n  ]"
        return json.dumps(value, ensure_ascii=False)

    fields = (f'  "{key}": {field(value)}' for key, value in reference.items())
    return "{\n" + ",\n".join(fields) + "\n}\n"


@torch.inference_mode()
def main() -> None:
    # This class follows tokenizer.json. AutoTokenizer builds GPT-2's pre-tokenizer instead, which
    # lacks the split at digits and so divides the whitespace before a number differently.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(MODEL)
    f32 = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    bf16 = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)

    scores, bf16_errors = [], []
    for text in TEXTS:
        token_ids = tokenizer.encode(text)
        exact = logprobs(f32, token_ids)
        rounded = [round(value, 6) for value in exact.tolist()]
        scores.append({"text": text, "token_ids": token_ids, "logprobs": rounded})
        bf16_errors.append((logprobs(bf16, token_ids) - exact).abs())

    reference = {
        "model": MODEL,
        "versions": {name: version(name) for name in ("torch", "transformers", "tokenizers")},
        "scores": scores,
        "bf16_mean_error": round(torch.cat(bf16_errors).mean().item(), 6),
        "generations": [generation(f32, tokenizer, prompt) for prompt in PROMPTS],
    }
    OUTPUT.parent.mkdir(parents=True, exist_ok=True)
    OUTPUT.write_text(to_json(reference), encoding="utf-8")
    print(f"wrote {OUTPUT}")


if __name__ == "__main__":
    main()
