"""Drive `temper serve` with the official OpenAI client: sameness, throughput and memory.

32 clients use four experts and four LoRAs. It needs Linux, idle cores, and the topics data.
"""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from inputs import MODEL, ROOT, built, random_expert, run, texts, write_rows
from openai import OpenAI
from safetensors.torch import save_file

CLIENTS, TOKENS, REQUESTS = 32, 32, 2000


def random_lora(folder: Path) -> str:
    """In PEFT's layout, of rank 8 on the queries and outputs of SmolLM2's attention."""
    parts, shapes = ("q_proj", "o_proj"), {"A": (8, 576), "B": (576, 8)}
    stem = "base_model.model.model.layers.{}.self_attn.{}.lora_{}.weight"
    tensors = {
        stem.format(layer, part, side): 0.02 * torch.randn(shape)
        for layer in range(30)
        for part in parts
        for side, shape in shapes.items()
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": parts}
    (folder / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
    return str(folder)


@contextmanager
def server(temper: Path, adapters: list[str]) -> Iterator[tuple[OpenAI, Path]]:
    """A client of a new server, and the file that tells that server's memory."""
    flags = [f"--adapter={index}={folder}" for index, folder in enumerate(adapters)]
    command = [str(temper), "serve", "--model", MODEL, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr or [] if "http://" in line).split()[-1]
            yield OpenAI(base_url=url, api_key="none"), Path(f"/proc/{process.pid}/status")
        finally:
            process.kill()


def ask(client: OpenAI, index: int, prompt: str, tokens: int) -> tuple[str, int]:
    """Greedy, and streamed in every other round of the adapters."""
    order = {"model": str(index % 8), "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    if index // 8 % 2:
        usage = {"include_usage": True}
        chunks = list(client.completions.create(**order, stream=True, stream_options=usage))
    else:
        chunks = [client.completions.create(**order)]
    text = "".join(choice.text for chunk in chunks for choice in chunk.choices)
    return text, chunks[-1].usage.completion_tokens


def together(client: OpenAI, prompts: list[str], tokens: int) -> list[tuple[str, int]]:
    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(lambda n: ask(client, n, prompts[n], tokens), range(len(prompts))))


def batch_rate(temper: Path, adapter: str, prompts: list[str], folder: Path) -> float:
    """Tokens a second of `generate` with one expert, less the time that it takes to start."""
    command = [temper, "generate", "--model", MODEL, "--adapter", adapter, "--raw", "--json"]
    start = run(*command, "--max-new-tokens", 1, "a").seconds
    rows = write_rows(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
    outcome = run(*command, "--max-new-tokens", TOKENS, "--input", rows)
    tokens = sum(len(json.loads(line)["token_ids"]) for line in outcome.output.splitlines())
    return tokens / (outcome.seconds - start)


def main() -> None:
    torch.manual_seed(0)
    temper, prompts = built("--bin", "temper"), texts(ROOT / "data" / "topics", CLIENTS, 32)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        adapters = [(random_expert, random_lora)[n % 2](folder / str(n)) for n in range(8)]
        with server(temper, adapters) as (client, status):
            turns = [{"role": "user", "content": "Why is the sky blue?"}]
            order = {"model": "0", "messages": turns, "max_tokens": 12, "seed": 1}
            whole = client.chat.completions.create(**order).choices[0].message.content
            chunks = client.chat.completions.create(**order, stream=True)
            streamed = "".join(chunk.choices[0].delta.content for chunk in chunks)
            print(
                f"{len(client.models.list().data)} names; chat streams alike: {whole == streamed}"
            )

            for _ in range(3):
                started = time.perf_counter()
                replies = together(client, prompts, TOKENS)
                rate = sum(tokens for _, tokens in replies) / (time.perf_counter() - started)
                batch = batch_rate(temper, adapters[0], prompts, folder)
                print(f"{rate:.1f} tokens/s against {batch:.1f} in a batch: {rate / batch:.0%}")
            alone = (ask(client, index, prompt, TOKENS) for index, prompt in enumerate(prompts))
            same = sum(a == b for a, b in zip(alone, replies, strict=True))
            print(f"{same} of {CLIENTS} replies are those given alone")

            for done in range(500, REQUESTS + 1, 500):
                together(client, [f"{done + index}" for index in range(500)], 2)
                resident = status.read_text().split("VmRSS:")[1].split()[0]
                print(f"after {done} more requests: {int(resident) * 1024 / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
