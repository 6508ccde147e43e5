"""Write the files in tests/reference that show how the `datasets` library stores named labels."""

import shutil
import tempfile
from pathlib import Path

from datasets import ClassLabel, Dataset, Features, Value

REFERENCE = Path(__file__).resolve().parent.parent / "tests" / "reference"
NAMES = ["late", "broken"]


def parcels(numbers: range, has_labels: bool) -> Dataset:
    texts = [f"Parcel {number} has {['not come', 'a hole'][number % 2]}." for number in numbers]
    labels = [number % 2 if has_labels else -1 for number in numbers]
    features = Features({"text": Value("string"), "label": ClassLabel(names=NAMES)})
    return Dataset.from_dict({"text": texts, "label": labels}, features)


def main() -> None:
    folder = REFERENCE / "labelled"
    parcels(range(6), True).to_parquet(folder / "train-00000-of-00002.parquet")
    parcels(range(6, 12), True).to_parquet(folder / "train-00001-of-00002.parquet")
    parcels(range(12, 15), False).to_parquet(folder / "test-00000-of-00001.parquet")
    with tempfile.TemporaryDirectory() as saved:
        parcels(range(2), True).save_to_disk(saved)
        shutil.copyfile(Path(saved) / "data-00000-of-00001.arrow", REFERENCE / "labelled.arrow")


if __name__ == "__main__":
    main()
