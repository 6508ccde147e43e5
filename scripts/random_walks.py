"""Random walks on a small graph: a task for ILQL whose best answers are known.

`make` writes datasets/walks and needs NumPy. `grade` judges walks as a `task.command`, and needs
only the standard library.
"""

import argparse
import json
import sys
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from string import ascii_lowercase

FOLDER = Path(__file__).resolve().parent.parent / "datasets" / "walks"
NODES = ascii_lowercase[:21]
GOAL = "a"
END = "<|endoftext|>"
LONGEST = 10
SEED = 1000
WALKS = 1000
# How often each start is a prompt. Replies are sampled, so one row for each would say little.
REPEATS = {"validation": 5, "test": 25}

Graph = dict[str, list[str]]


def shortest(graph: Graph, start: str) -> int:
    """The nodes on the shortest way to the goal, or LONGEST if there is no shorter one."""
    reached, length = {start}, 1
    while GOAL not in reached and length < LONGEST:
        reached, length = {to for node in reached for to in graph[node]}, length + 1
    return length


def optimality(graph: Graph, walk: str) -> float:
    """1 for a shortest way, and 0 for a walk that leaves the graph or does not arrive in time."""
    length = walk.find(GOAL) + 1
    steps = pairwise(walk[:length])
    if not 0 < length < LONGEST or any(to not in graph.get(node, []) for node, to in steps):
        return 0.0
    return (LONGEST - length) / (LONGEST - shortest(graph, walk[0]))


def write_lines(name: str, rows: Iterable[object]) -> None:
    text = "".join(json.dumps(row) + "\n" for row in rows)
    (FOLDER / name).write_text(text, encoding="utf-8", newline="\n")


def make() -> None:
    """The draws are those of trlX's example with the same seed, so that results can be compared."""
    from numpy.random import RandomState

    rng = RandomState(SEED)
    graph: Graph = {node: [] for node in NODES}
    while not all(graph.values()):
        graph = {
            node: [to for to, draw in zip(NODES, draws, strict=True) if draw > 0.9 and to != node]
            for node, draws in zip(NODES, rng.rand(len(NODES), len(NODES)), strict=True)
        }
    # Nothing but the end may follow the goal.
    graph[GOAL] = [END]
    rows = []
    for _ in range(WALKS):
        walk = GOAL
        while walk == GOAL:
            walk = NODES[rng.randint(len(NODES))]
        while walk[-1] != GOAL and len(walk) < LONGEST:
            walk += graph[walk[-1]][rng.randint(len(graph[walk[-1]]))]
        rows.append({"prompt": walk[0], "output": walk[1:], "reward": optimality(graph, walk)})
    write_lines("train.jsonl", rows)
    write_lines("edges.json", [graph])
    for split, repeats in REPEATS.items():
        write_lines(f"{split}.jsonl", ({"prompt": start} for start in NODES[1:] * repeats))


def grade() -> None:
    graph = json.loads((FOLDER / "edges.json").read_text(encoding="utf-8"))
    for line in sys.stdin:
        request = json.loads(line)
        reward = optimality(graph, request["input"] + request["reply"])
        print(json.dumps({"reward": reward}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["make", "grade"])
    {"make": make, "grade": grade}[parser.parse_args().job]()
