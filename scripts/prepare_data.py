"""Turn public data sets into the JSONL files that Temper's configs read.

Needs only the standard library.
"""

import argparse
import itertools
import json
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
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

# A review is kept if it is this short, and its mean rating (from -4 to 4) is this far from 0.
REVIEW_WORDS = 20
REVIEW_RATING = 1.0
# Rows for each label. The rest are for training.
REVIEW_SPLITS = {"test": 150, "validation": 50}
# Rows of all ratings. The rest are for training.
RATING_SPLITS = {"test": 400, "validation": 200}
# A pair is two sentences with the same first words, whose ratings are at least this far apart.
OPENING_WORDS = 2
PAIR_RATING_GAP = 1.0
PAIRS_PER_OPENING = 8
# Openings in each split, so that no prompt and no sentence is in two. The rest are for training.
OPENING_SPLITS = {"test": 80, "validation": 30}


def write_rows(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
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


def prepare_reviews(ratings: Path, out: Path) -> None:
    """Split the short, clearly rated sentences, with as many positive ones as negative ones."""
    texts: dict[str, set[str]] = {"negative": set(), "positive": set()}
    for line in ratings.read_text(encoding="utf-8").splitlines():
        _, rating, text = line.split("\t", 2)
        if abs(float(rating)) >= REVIEW_RATING and len(text.split()) <= REVIEW_WORDS:
            texts["positive" if float(rating) > 0 else "negative"].add(text.strip())

    rng = random.Random(0)
    shuffled = [rng.sample(sorted(group), len(group)) for group in texts.values()]
    pairs = list(zip(*shuffled, strict=False))
    out.mkdir(parents=True, exist_ok=True)
    for name, count in [*REVIEW_SPLITS.items(), ("train", len(pairs))]:
        rows = [
            {"text": text, "label": label}
            for pair in pairs[:count]
            for label, text in zip(texts, pair, strict=True)
        ]
        del pairs[:count]
        rng.shuffle(rows)
        write_rows(out / f"{name}.jsonl", rows)


def prepare_ratings(ratings: Path, out: Path) -> None:
    """Split every distinct sentence, with its mean rating."""
    lines = (line.split("\t", 2) for line in ratings.read_text(encoding="utf-8").splitlines())
    rated = {text.strip(): float(rating) for _, rating, text in lines if text.strip()}
    rows = [{"text": text, "rating": rating} for text, rating in rated.items()]
    random.Random(0).shuffle(rows)
    out.mkdir(parents=True, exist_ok=True)
    for name, count in [*RATING_SPLITS.items(), ("train", len(rows))]:
        write_rows(out / f"{name}.jsonl", rows[:count])
        del rows[:count]


def prepare_pairs(ratings: Path, out: Path) -> None:
    """Take a common opening as the prompt, and prefer the continuation with the higher rating."""
    continuations: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for line in ratings.read_text(encoding="utf-8").splitlines():
        _, rating, text = line.split("\t", 2)
        words = text.split()
        if len(words) > OPENING_WORDS:
            opening = " ".join(words[:OPENING_WORDS])
            continuations[opening][" ".join(words[OPENING_WORDS:])] = float(rating)

    rng = random.Random(0)
    groups: list[list[Row]] = []
    for opening, rating_of in continuations.items():
        pairs = [
            {"prompt": opening, "chosen": chosen, "rejected": rejected}
            for chosen, rejected in itertools.permutations(rating_of, 2)
            if rating_of[chosen] - rating_of[rejected] >= PAIR_RATING_GAP
        ]
        if pairs:
            groups.append(rng.sample(pairs, min(len(pairs), PAIRS_PER_OPENING)))
    rng.shuffle(groups)
    out.mkdir(parents=True, exist_ok=True)
    for name, count in [*OPENING_SPLITS.items(), ("train", len(groups))]:
        write_rows(out / f"{name}.jsonl", [pair for group in groups[:count] for pair in group])
        del groups[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, prepare, summary, source in [
        (
            "topics",
            prepare_topics,
            "ten-way topic labels from CLINC150 (Larson et al. 2019, CC BY 3.0)",
            "folder with data_full.json and domains.json",
        ),
        (
            "reviews",
            prepare_reviews,
            "positive and negative sentences from VADER's ratings (Hutto and Gilbert 2014, MIT)",
            "the file amazonReviewSnippets_GroundTruth.txt",
        ),
        (
            "ratings",
            prepare_ratings,
            "all of those sentences, each with its rating",
            "the file amazonReviewSnippets_GroundTruth.txt",
        ),
        (
            "pairs",
            prepare_pairs,
            "preference pairs of those sentences that begin alike",
            "the file amazonReviewSnippets_GroundTruth.txt",
        ),
    ]:
        command = commands.add_parser(name, help=summary)
        command.add_argument("source", type=Path, metavar="SOURCE", help=source)
        command.add_argument("out", type=Path, metavar="OUT", help="folder for the three splits")
        command.set_defaults(prepare=prepare)
    arguments = parser.parse_args()
    try:
        arguments.prepare(arguments.source, arguments.out)
    except OSError as error:
        parser.error(str(error))
    except (KeyError, ValueError) as error:
        parser.error(f"{arguments.source} does not have the published layout: {error!r}")


if __name__ == "__main__":
    main()
