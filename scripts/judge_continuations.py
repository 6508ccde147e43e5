"""Have an outside classifier judge how a run of configs/dpo.toml continues held-out prompts."""

import argparse
import json
import math
import statistics
from pathlib import Path

from check_gpt_and_shards import SMALL
from judge_sentiment import JUDGE, SHOWN, perplexity, run_on
from transformers import pipeline

SAMPLES_PER_PROMPT = 5
SAMPLING = ["--raw", "--temperature=1", "--top-k=20", "--max-new-tokens=40"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("rows", type=Path, help="a JSONL file with `prompt`")
    arguments = parser.parse_args()
    lines = arguments.rows.read_text(encoding="utf-8").splitlines()
    distinct = sorted({json.loads(line)["prompt"] for line in lines})
    prompts = [prompt for prompt in distinct for _ in range(SAMPLES_PER_PROMPT)]
    judge = pipeline("text-classification", JUDGE)

    # The samples of a prompt are not independent, so each prompt is one observation.
    shares: dict[str, list[float]] = {}
    for name, flags in {"base": [], "tuned": ["--adapter", arguments.run]}.items():
        replies = run_on("prompt", prompts, "generate", "--model", SMALL, *flags, *SAMPLING)
        texts = [f"{prompt}{reply['text']}" for prompt, reply in zip(prompts, replies, strict=True)]
        positive = [verdict["label"] == "POSITIVE" for verdict in judge(texts)]
        starts = range(0, len(texts), SAMPLES_PER_PROMPT)
        shares[name] = [statistics.fmean(positive[at : at + SAMPLES_PER_PROMPT]) for at in starts]
        print(
            f"{name}: {statistics.fmean(positive):.3f} of {len(texts)} positive,",
            f"perplexity {perplexity(prompts, texts):.1f}, {len(set(texts))} distinct",
        )
        for start in starts[:SHOWN]:
            print(f"    {texts[start]!r}", flush=True)

    changes = [tuned - base for tuned, base in zip(shares["tuned"], shares["base"], strict=True)]
    mean = statistics.fmean(changes)
    margin = 1.96 * statistics.stdev(changes) / math.sqrt(len(changes))
    print(f"change {mean:+.3f} ({mean - margin:+.3f} to {mean + margin:+.3f})")


if __name__ == "__main__":
    main()
