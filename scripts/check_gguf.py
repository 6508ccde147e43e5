"""Hold Temper's GGUF exports against llama.cpp and Ollama, whose programs must be on the PATH.

`tiny` compares greedy tokens and log-probabilities for each family's tiny model, and records the
checked files in tests/reference/gguf.json. `tokenizers MODEL...` compares token ids on 1,000 texts.
`ollama RUN` has Ollama answer the test rows of a run. TEMPER names the program to check.
"""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from make_tiny_models import MODELS, write_model
from tiny_checkpoints import CHECKPOINTS, END_OF_TEXT, END_OF_TURN
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

ROOT = MODELS.parent
TEMPER = os.getenv("TEMPER", "temper")
PROMPT = "The smith heats the steel, then the steel rests in the oil, and then it is tempered"
NEW_TOKENS = 32
# llama.cpp looks GELU up in a table of f16 values.
MAX_LOG_PROB_ERROR = 1e-3

# These take out the options of the tiny models that llama.cpp lacks, and that the export refuses.
YARN = {
    "rope_type": "yarn",
    "rope_theta": 5e3,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
}
CONFIG_CHANGES: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {"use_sliding_window": False, "layer_types": None, "rope_parameters": YARN},
    "phi3": {
        "sliding_window": None,
        "original_max_position_embeddings": 1024,
        "max_position_embeddings": 4096,
    },
    "deepseek-v2": {"topk_method": "greedy"},
}
# These changes need weights of other shapes.
SHAPE_CHANGES: dict[str, dict[str, Any]] = {
    "olmoe": {"clip_qkv": None, "num_key_value_heads": 4},
    "qwen3.5": {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2},
    "qwen2-moe": {"mlp_only_layers": []},
    "qwen3-moe": {"decoder_sparse_step": 1},
}

TEXT_PIECES = [
    *("Hello", "world", "don't", "I'M", "we'll", "camelCaseName", "snake_case", "x86-64", "e.g."),
    *("1", "42", "1234567", "3.14", "1,000.50", "2026-12-31", "½", "²", "٣٤", "$5", "50%"),
    *(
        "café",
        "naïve",
        "Straße",
        "Привет",
        "γειά",
        "你好世界",
        "こんにちは",
        "안녕",
        "مرحبا",
        "नमस्ते",
    ),
    *("😀", "👩\u200d🔬", "🇳🇴", "…", "—", "“so”", "«a»", "→", "e\u0301", "\u00a0", "\u3000"),
    *("def f(x):", "a[i] += 1;", "</div>", "http://a.b/c?d=e", "\\n", "#!", "'", '"', "..."),
]
SEPARATORS = [" ", " ", " ", "", "  ", "\n", "\n\n", "\t", "    ", "\r\n", " \n ", ", ", ". "]


def run(*words: object, env: dict[str, str] | None = None) -> str:
    command = [str(word) for word in words]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=env)
    if result.returncode != 0:
        raise SystemExit(f"{command} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def post(url: str, body: dict[str, Any]) -> dict[str, Any]:
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as response:
        return json.loads(response.read().decode(errors="replace"))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def serving(
    command: list[str], ready_url: str, env: dict[str, str] | None = None
) -> Iterator[None]:
    """Run a server, and wait until it answers at `ready_url`."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=env) as process,
    ):
        try:
            while process.poll() is None:
                try:
                    urllib.request.urlopen(ready_url).close()
                    break
                except OSError:
                    time.sleep(0.05)
            else:
                log.seek(0)
                raise SystemExit(f"{command} ended:\n{log.read()[-2000:]}")
            yield
        finally:
            process.terminate()


def export(out: Path, quantize: str, *source: object) -> Path:
    run(TEMPER, "export", *source, "--format", "gguf", "--quantize", quantize, "--out", out)
    return out / "model.gguf"


def compare_tiny_model(model: Path, gguf: Path) -> bool:
    """`llama-debug` saves the logits after a prompt. `llama-completion` prints raw bytes."""
    # llama.cpp takes `</s>` for an end token by its name, so both programs must pass it over.
    end_tokens = {"eos_token_id": [END_OF_TURN, END_OF_TEXT]}
    (model / "generation_config.json").write_text(json.dumps(end_tokens), encoding="utf-8")
    flags = ["--model", model, "--precision", "f32", "--json"]
    limits = ["--min-new-tokens", NEW_TOKENS, "--max-new-tokens", NEW_TOKENS]
    expected = json.loads(run(TEMPER, "generate", *flags, *limits, "--raw", PROMPT))["token_ids"]
    rows = model / "prompt.jsonl"
    rows.write_text(json.dumps({"text": PROMPT + "."}), encoding="utf-8")
    expected_log_prob = json.loads(run(TEMPER, "score", *flags, "--input", rows))["logprobs"][-1]

    llama = ["--model", str(gguf), "--prompt", PROMPT, "--threads", "1", "--flash-attn", "off"]
    llama += ["--cache-type-k", "f32", "--cache-type-v", "f32"]
    run("llama-debug", *llama, "--save-logits", "--logits-output-dir", model)
    logits = torch.frombuffer(
        bytearray((model / "llamacpp-model.bin").read_bytes()), dtype=torch.float32
    )
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    error = abs(logits.log_softmax(0)[tokenizer.token_to_id(".")].item() - expected_log_prob)

    llama += ["--temp", "0", "--ignore-eos", "--predict", str(NEW_TOKENS), "--special"]
    command = ["llama-completion", *llama, "--no-conversation", "--no-display-prompt"]
    found = subprocess.run(command, capture_output=True, check=True).stdout.removesuffix(b"\n\n")
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    pieces = "".join(tokenizer.id_to_token(token) or "" for token in expected)
    # It prints nothing for the byte 0.
    is_same = found == bytes(byte_of[character] for character in pieces).replace(b"\0", b"")
    print(f"{model.name:17} same tokens: {is_same}, log-probability within {error:.1e}")
    return is_same and error < MAX_LOG_PROB_ERROR


def check_tiny(folder: Path) -> bool:
    records = {}
    are_all_equal = True
    for checkpoint in CHECKPOINTS:
        name = checkpoint.name
        model = Path(shutil.copytree(MODELS / name, folder / name))
        changes = CONFIG_CHANGES.get(name, {})
        config = json.loads((model / "config.json").read_text(encoding="utf-8"))
        (model / "config.json").write_text(json.dumps(config | changes), encoding="utf-8")
        if name in SHAPE_CHANGES:
            torch.manual_seed(0)
            write_model(replace(checkpoint, config=checkpoint.config | SHAPE_CHANGES[name]), model)
        gguf = export(model / "gguf", "f32", "--model", model)
        are_all_equal &= compare_tiny_model(model, gguf)
        if name not in SHAPE_CHANGES:
            records[name] = {"config": changes, "crc32": zlib.crc32(gguf.read_bytes())}
    if are_all_equal:
        lines = ",\n".join(
            f"  {json.dumps(name)}: {json.dumps(case)}" for name, case in records.items()
        )
        (ROOT / "tests/reference/gguf.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
    return are_all_equal


def varied_texts() -> list[str]:
    """Support requests, lines of this repository, and mixtures of scripts, numbers and spaces."""
    rng = random.Random(0)
    rows = (ROOT / "datasets/support/train.jsonl").read_text(encoding="utf-8").splitlines()
    texts = [json.loads(row)["text"] for row in rng.sample(rows, 200)]
    files = sorted([*ROOT.glob("docs/**/*.md"), *ROOT.glob("src/model/*.rs")])
    blocks = [block for file in files for block in file.read_text(encoding="utf-8").split("\n\n")]
    texts += rng.sample(
        [block for block in blocks if "<|" not in block and "<s>" not in block], 300
    )
    for _ in range(500):
        pieces = (
            rng.choice(SEPARATORS) + rng.choice(TEXT_PIECES) for _ in range(rng.randint(1, 30))
        )
        texts.append("".join(pieces) + rng.choice(SEPARATORS))
    return texts


def check_tokenizer(folder: Path, model: str) -> bool:
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    # GPT-2 leaves the name of its end token to its tokenizer's class.
    tokenizer.eos_token = tokenizer.eos_token or "<|endoftext|>"
    texts = varied_texts()
    # Both tokenise the text between two end tokens on its own, so one call does for all texts.
    joined = "".join(tokenizer.eos_token + text for text in texts)
    (folder / "texts.txt").write_text(joined, encoding="utf-8", newline="")
    gguf = export(folder / "gguf", "q4_0", "--model", model)
    flags = ["--file", folder / "texts.txt", "--ids", "--no-bos", "--no-escape", "--log-disable"]
    found = json.loads(run("llama-tokenize", "--model", gguf, *flags))
    shutil.rmtree(gguf.parent)

    def by_text(ids: list[int]) -> list[list[int]]:
        starts = [index for index, token in enumerate(ids) if token == tokenizer.eos_token_id]
        return [ids[start:end] for start, end in zip(starts, [*starts[1:], len(ids)], strict=True)]

    expected = tokenizer.encode(joined, add_special_tokens=False, verbose=False)
    cases = zip(texts, by_text(found), by_text(expected), strict=True)
    different = [text for text, found_ids, expected_ids in cases if found_ids != expected_ids]
    print(
        f"{model}: {len(texts) - len(different)} of {len(texts)} texts have the same ids",
        different[:3],
    )
    return not different


def check_ollama(folder: Path, run_folder: Path) -> bool:
    outputs = (run_folder / "outputs/test-tuned.jsonl").read_text(encoding="utf-8")
    rows = [json.loads(line) for line in outputs.splitlines()]
    host = f"127.0.0.1:{free_port()}"
    env = os.environ | {"OLLAMA_HOST": host, "HOME": str(folder), "OLLAMA_NO_CLOUD": "1"}
    agreements = {}
    with serving(["ollama", "serve"], f"http://{host}", env):
        for quantize in ("q8_0", "q4_0"):
            gguf = export(folder / quantize, quantize, "--adapter", run_folder, "--score=false")
            run("ollama", "create", quantize, "-f", gguf.parent / "Modelfile", env=env)
            same = right = 0
            for row in rows:
                turns = [{"role": "user", "content": row["input"]}]
                body = {"model": quantize, "messages": turns, "stream": False}
                reply = post(f"http://{host}/api/chat", body)["message"]["content"].strip()
                same += reply == row["text"].strip()
                right += reply == row["target"]
            print(
                f"{quantize}: the run's answer on {same} of {len(rows)} rows, the target on {right}"
            )
            agreements[quantize] = same / len(rows)
    return agreements["q8_0"] >= 0.95


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        match sys.argv[1:]:
            case ["tiny"]:
                results = [check_tiny(folder)]
            case ["tokenizers", *models] if models:
                results = [check_tokenizer(folder, model) for model in models]
            case ["ollama", run_folder]:
                results = [check_ollama(folder, Path(run_folder))]
            case _:
                raise SystemExit(__doc__)
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
