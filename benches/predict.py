"""Time `temper predict` against batched `transformers`, and measure its memory on longer files.

The run must have a classification head. Both times leave out starting up and loading the model.
"""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path

import torch
from inputs import built, read_rows, run, write_rows
from transformers import pipeline

BATCH_SIZE = 32


def repeated(texts: list[str], count: int, path: Path) -> str:
    return write_rows(
        path, [{"text": text} for text in itertools.islice(itertools.cycle(texts), count)]
    )


def compare(temper: Path, run_folder: Path, texts: list[str], folder: Path) -> None:
    predict = [temper, "predict", run_folder, "--json"]
    start_up = run(*predict, repeated(texts, 1, folder / "one.jsonl")).seconds
    outcome = run(*predict, repeated(texts, len(texts), folder / "all.jsonl"))
    answers = [json.loads(line) for line in outcome.output.splitlines()]
    print(f"temper: {len(texts) / (outcome.seconds - start_up):.0f} rows a second")

    export = folder / "export"
    run(temper, "export", "--adapter", run_folder, "--format", "merged", "--out", export)
    classify = pipeline(
        "text-classification", model=str(export), trust_remote_code=True, dtype=torch.float32
    )
    for name, key in [("in the file's order", None), ("sorted by length", len)]:
        started = time.perf_counter()
        ordered = sorted(texts, key=key) if key else texts
        found = dict(zip(ordered, classify(ordered, batch_size=BATCH_SIZE), strict=True))
        speed = len(texts) / (time.perf_counter() - started)
        pairs = [(found[text], answer) for text, answer in zip(texts, answers, strict=True)]
        same = sum(theirs["label"] == ours["label"] for theirs, ours in pairs)
        gap = max(abs(theirs["score"] - ours["probability"]) for theirs, ours in pairs)
        print(f"transformers, {name}: {speed:.0f} rows a second")
        print(f"  {same} of {len(texts)} labels agree, and probabilities within {gap:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder")
    parser.add_argument("rows", type=Path, help="a JSONL file with the column `text`")
    parser.add_argument("--memory", type=int, nargs="*", default=[], help="numbers of rows")
    parser.add_argument("--temper", type=Path, help="the binary, if it is not to be built")
    arguments = parser.parse_args()
    temper = arguments.temper or built("--bin", "temper")
    run_folder = arguments.run.resolve()
    texts = [row["text"] for row in read_rows(arguments.rows)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for count in arguments.memory:
            rows = repeated(texts, count, folder / f"{count}.jsonl")
            outcome = run(temper, "predict", run_folder, rows, "--out", folder / f"{count}.csv")
            print(f"{count} rows: {outcome.gigabytes:.2f} GB, {outcome.seconds:.0f} s")
        if not arguments.memory:
            compare(temper, run_folder, texts, folder)


if __name__ == "__main__":
    main()
