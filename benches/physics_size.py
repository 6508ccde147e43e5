"""Measure the time and the peak memory of column physics on 100,000 and 1,000,000 column-steps.

The record repeats the four synthetic columns, each copy a little warmer than the one before.
"""

import re
import subprocess
import tempfile
from pathlib import Path

import netCDF4
import numpy as np
from inputs import ROOT, built, run

COLUMN_STEPS = (100_000, 1_000_000)
TIMES = 481


def write_record(path: Path, source: Path, columns: int) -> None:
    arrays = dict(np.load(source))
    s, q = np.split(arrays["target"], 2, axis=-1)
    s_advection, q_advection = np.split(arrays["advection"], 2, axis=-1)
    sensible, latent, insolation = np.moveaxis(arrays["surface"], -1, 0)
    fields = {
        "s": (s, "J/kg"),
        "q": (q, "kg/kg"),
        "s_advection": (s_advection, "W/kg"),
        "q_advection": (q_advection, "kg/kg/s"),
        "sensible": (sensible, "W/m2"),
        "latent": (latent, "W/m2"),
        "insolation": (insolation, "W/m2"),
    }
    with netCDF4.Dataset(path, "w", format="NETCDF3_64BIT_OFFSET") as file:

        def add(name: str, values: np.ndarray, units: str, dims: tuple[str, ...]) -> None:
            variable = file.createVariable(name, "f4", dims)
            variable.units = units
            variable[:] = values

        for name, size in {"time": TIMES, "column": columns, "level": s.shape[-1]}.items():
            file.createDimension(name, size)
        add("time", 3 * np.arange(TIMES), "hours", ("time",))
        add("pressure", arrays["pressure"], "Pa", ("level",))
        for name, (originals, units) in fields.items():
            values = originals[np.arange(columns) % len(originals)]  # [column, time, level]
            if name == "s":
                values += np.linspace(0, 100, columns)[:, None, None]
            add(name, values.swapaxes(0, 1), units, ("time", "column", "level")[: values.ndim])


def estimate(temper: Path, *arguments: object) -> str:
    """The line in which a run of no steps tells its memory."""
    command = [str(word) for word in (temper, *arguments, "--set", "train.steps=0")]
    notes = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return re.findall("about .*", notes)[0]


def main() -> None:
    temper = built("--bin", "temper")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        whole = ["--window", TIMES, "--validation-share", 0, "--test-share", 0]
        run(temper, "physics", "prepare", "synthetic", *whole, "--out", folder / "source")
        for size in COLUMN_STEPS:
            record = folder / "record.nc"
            write_record(record, folder / "source" / "train.npz", round(size / (TIMES - 1)))
            train = ["physics", "train", ROOT / "configs" / "physics.toml"]
            train += ["--set", f"data.train={record}"]
            outcome = run(temper, *train, "--out", folder / f"run-{size}")
            needs = estimate(temper, *train, "--out", folder / f"estimate-{size}")
            print(f"{size}: {outcome.seconds:.0f} s, {outcome.gigabytes:.2f} GB; estimated {needs}")


if __name__ == "__main__":
    main()
