"""Turn public data sets into the JSONL files that Temper's configs read.

Needs only the standard library.
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path

Row = dict[str, str]

# CLINC150's domains, and the one-word label that stands for each.
TOPICS = {
    "auto_and_commute": "car",
    "banking": "banking",
    "credit_cards": "cards",
    "home": "home",
    "kitchen_and_dining": "food",
    "meta": "settings",
    "small_talk": "chat",
    "travel": "travel",
    "utility": "utility",
    "work": "work",
}

# Each output file, the CLINC150 split that it draws on, and its number of rows for each label.
TOPIC_SPLITS = [("train", "train", 1500), ("validation", "val", 30), ("test", "test", 100)]


def write_rows(path: Path, rows: list[Row]) -> None:
    lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    path.write_text("".join(lines), encoding="utf-8", newline="\n")
    print(f"wrote {len(rows)} rows to {path}")


def draw_evenly(groups: list[list[str]], count: int, rng: random.Random) -> list[str]:
    """Shuffle equally long groups in place, then take from each in turn until there are `count`."""
    rng.shuffle(groups)
    for group in groups:
        rng.shuffle(group)
    return [text for turn in zip(*groups, strict=True) for text in turn][:count]


def topic_rows(
    examples: list[list[str]], domains: dict[str, list[str]], per_label: int, rng: random.Random
) -> list[Row]:
    """Label [text, intent] pairs by domain, balanced over the domains and over their intents."""
    texts_of: defaultdict[str, list[str]] = defaultdict(list)
    for text, intent in examples:
        texts_of[intent].append(text)

    rows: list[Row] = []
    for domain, label in TOPICS.items():
        groups = [texts_of[intent] for intent in sorted(domains[domain])]
        rows += ({"text": text, "label": label} for text in draw_evenly(groups, per_label, rng))
    rng.shuffle(rows)
    return rows


def prepare_topics(clinc: Path, out: Path) -> None:
    splits = json.loads((clinc / "data_full.json").read_text(encoding="utf-8"))
    domains = json.loads((clinc / "domains.json").read_text(encoding="utf-8"))
    out.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    for name, source, per_label in TOPIC_SPLITS:
        write_rows(out / f"{name}.jsonl", topic_rows(splits[source], domains, per_label, rng))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    topics = commands.add_parser(
        "topics", help="ten-way topic labels from CLINC150 (Larson et al. 2019, CC BY 3.0)"
    )
    topics.add_argument(
        "clinc", type=Path, metavar="CLINC_DIR", help="folder with data_full.json and domains.json"
    )
    topics.add_argument("out", type=Path, metavar="OUT", help="folder for the three splits")
    arguments = parser.parse_args()
    try:
        prepare_topics(arguments.clinc, arguments.out)
    except OSError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
