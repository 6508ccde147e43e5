"""Sweep beta for a run of configs/sentiment.toml, and have an outside classifier judge the text.

Each prompt is the first two words of a row. The perplexity is that of the continuations under
GPT-2, which played no part in the run.
"""

import argparse
import json
import math
import statistics
import tempfile
from pathlib import Path

from check_gpt_and_shards import SMALL, rows
from transformers import pipeline

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
READER = "openai-community/gpt2"
SHOWN = 4


def run_on(column: str, texts: list[str], *words: object) -> list[dict[str, list[float]]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.jsonl"
        path.write_text("".join(json.dumps({column: text}) + "\n" for text in texts), "utf-8")
        return rows(*words, "--input", path)


def perplexity(prompts: list[str], texts: list[str]) -> float:
    starts, wholes = (run_on("text", part, "score", "--model", READER) for part in (prompts, texts))
    pairs = zip(starts, wholes, strict=True)
    new = [value for start, whole in pairs for value in whole["logprobs"][len(start["logprobs"]) :]]
    return math.exp(-statistics.fmean(new))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("rows", type=Path, help="a JSONL file with `text`")
    parser.add_argument("--beta", type=float, nargs="+", default=[0, 1, 4])
    arguments = parser.parse_args()
    lines = arguments.rows.read_text(encoding="utf-8").splitlines()
    prompts = [" ".join(json.loads(line)["text"].split()[:2]) for line in lines]
    judge, first = pipeline("text-classification", JUDGE), list[bool]()
    for beta in arguments.beta:
        tuned = ["--model", SMALL, "--adapter", arguments.run, f"--beta={beta}"]
        replies = run_on("prompt", prompts, "generate", *tuned)
        texts = [f"{prompt}{reply['text']}" for prompt, reply in zip(prompts, replies, strict=True)]
        positive = [verdict["label"] == "POSITIVE" for verdict in judge(texts)]
        first = first or positive
        changes = [now - then for now, then in zip(positive, first, strict=True)]
        mean, error = statistics.fmean(changes), statistics.stdev(changes) / math.sqrt(len(changes))
        print(
            f"beta {beta:g}: {statistics.fmean(positive):.3f} of {len(texts)} positive,",
            f"change {mean:+.3f} ({mean - 1.96 * error:+.3f} to {mean + 1.96 * error:+.3f}),",
            f"perplexity {perplexity(prompts, texts):.1f}, {len(set(texts))} distinct",
        )
        for text in texts[:SHOWN]:
            print(f"    {text!r}", flush=True)


if __name__ == "__main__":
    main()
