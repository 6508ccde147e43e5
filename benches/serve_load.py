"""Put a running server with OpenAI's interface under load: `temper serve`, or `llama-server`.

`fairness URL` times a four-token request beside three kinds of heavy work, and checks that replies
are what they are alone. `mixed URL PID SECONDS` runs clients of which some drop, and watches the
memory of process PID. URL is as in http://127.0.0.1:8000/v1. It needs Linux and idle cores.
"""

import json
import random
import statistics
import sys
import threading
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROWS = (Path(__file__).resolve().parent.parent / "datasets/support/train.jsonl").read_text("utf-8")
SENTENCES = [json.loads(row)["text"] for row in ROWS.splitlines()]
MIXED_CLIENTS = 8
DROPPING_SHARE = 0.2


@dataclass
class Outcome:
    """What one streamed request received."""

    first_choice_text: str = ""
    num_chunks: int = 0
    prompt_tokens: int = 0
    first_token_seconds: float | None = None
    seconds: float = 0.0


def ask(
    url: str, text: str, should_drop: Callable[[Outcome], bool] | None = None, **fields: object
) -> Outcome:
    body = {"model": "base", "messages": [{"role": "user", "content": text}], "seed": 0, **fields}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode(), headers)
    outcome = Outcome()
    started = time.perf_counter()
    with urllib.request.urlopen(request) as response:
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            outcome.prompt_tokens = (chunk.get("usage") or {}).get("prompt_tokens", 0)
            # An error has no `choices`, and so ends the benchmark.
            for choice in chunk["choices"]:
                if content := choice["delta"].get("content"):
                    outcome.num_chunks += 1
                    outcome.first_choice_text += content if choice["index"] == 0 else ""
                    outcome.first_token_seconds = (
                        outcome.first_token_seconds or time.perf_counter() - started
                    )
            if should_drop and should_drop(outcome):
                break
    outcome.seconds = time.perf_counter() - started
    return outcome


def ask_short(url: str) -> Outcome:
    return ask(url, "Name a colour.", max_tokens=4)


def probe_beside(
    url: str, name: str, requests: list[dict[str, Any]], max_seconds: float
) -> list[Outcome]:
    """Send `requests` at once, and short ones beside them until they end or the time is up."""
    alone = ask_short(url)
    deadline = time.perf_counter() + max_seconds
    with ThreadPoolExecutor(len(requests)) as pool:
        futures = [
            pool.submit(ask, url, should_drop=lambda _: time.perf_counter() > deadline, **request)
            for request in requests
        ]
        probes = []
        time.sleep(0.1)
        while not all(future.done() for future in futures):
            probes.append(ask_short(url))
            time.sleep(0.5)
    assert all(probe.first_choice_text == alone.first_choice_text for probe in probes)
    seconds = [probe.seconds for probe in probes]
    print(f"beside {name}: {len(probes)} short requests, which take {alone.seconds:.2f} s alone")
    print(f"  median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s")
    return [future.result() for future in futures]


def fairness(url: str) -> None:
    story: dict[str, Any] = {
        "text": "Write a very long story.",
        "max_tokens": 4096,
        "temperature": 1.5,
    }
    (beside,) = probe_beside(url, "n=8, max_tokens=4096", [story | {"n": 8}], 30)
    length = len(beside.first_choice_text)
    alone = ask(url, should_drop=lambda outcome: len(outcome.first_choice_text) >= length, **story)
    assert alone.first_choice_text.startswith(beside.first_choice_text)

    clients: list[dict[str, Any]] = [
        {"text": text, "max_tokens": 64, "seed": index} for index, text in enumerate(SENTENCES[:32])
    ]
    for request, beside in zip(clients, probe_beside(url, "32 clients", clients, 600), strict=True):
        assert beside.first_choice_text == ask(url, **request).first_choice_text

    long_prompt: dict[str, Any] = {"text": " ".join(SENTENCES[:470]), "max_tokens": 8}
    (beside,) = probe_beside(url, "a long prompt", [long_prompt], 600)
    alone = ask(url, **long_prompt)
    assert beside.first_choice_text == alone.first_choice_text
    print(
        f"  its {beside.prompt_tokens} tokens: {beside.seconds:.0f} s, alone {alone.seconds:.0f} s"
    )
    print("every reply is what it is alone")


def resident_megabytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return round(int(status.split("VmRSS:")[1].split()[0]) * 1024 / 1e6)


def mixed(url: str, pid: int, seconds: float) -> None:
    has_ended = threading.Event()

    def client(seed: int) -> list[Outcome]:
        rng = random.Random(seed)
        outcomes = []
        while not has_ended.is_set():
            text = " ".join(rng.sample(SENTENCES, rng.choice([1, 1, 1, 2, 5, 5, 20, 60])))
            limit = rng.randint(1, 16) if rng.random() < DROPPING_SHARE else sys.maxsize

            def should_drop(outcome: Outcome, limit: int = limit) -> bool:
                return outcome.num_chunks >= limit or has_ended.is_set()

            sampling = {"temperature": 0.8, "top_k": 40, "seed": rng.randrange(1 << 30)}
            outcomes.append(
                ask(url, text, should_drop, max_tokens=rng.choice([4, 32, 128]), **sampling)
            )
        return outcomes

    started = time.perf_counter()
    with ThreadPoolExecutor(MIXED_CLIENTS) as pool:
        futures = [pool.submit(client, seed) for seed in range(MIXED_CLIENTS)]
        memory = []
        for _ in range(10):
            time.sleep(seconds / 10)
            memory.append(resident_megabytes(pid))
        has_ended.set()
    outcomes = [outcome for future in futures for outcome in future.result()]
    rate = sum(outcome.num_chunks for outcome in outcomes) / (time.perf_counter() - started)
    waits = [outcome.first_token_seconds for outcome in outcomes if outcome.first_token_seconds]
    percentiles = statistics.quantiles(waits, n=100)
    print(f"{len(outcomes)} requests, no error, {rate:.1f} tokens/s")
    print(f"first token: median {percentiles[49]:.2f} s, 95th percentile {percentiles[94]:.2f} s")
    print("resident MB after each tenth:", *memory)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["fairness", server_url]:
            fairness(server_url)
        case ["mixed", server_url, server_pid, duration]:
            mixed(server_url, int(server_pid), float(duration))
        case _:
            raise SystemExit(__doc__)
