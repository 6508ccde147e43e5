"""Running the check's commands, so that none can fail or hang the whole check."""

import json
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Outcome:
    """What a command printed, even if it was cut short, and what went wrong with it."""

    stdout: str
    stderr: str
    problem: str | None

    def json_lines(self) -> list[dict[str, Any]]:
        lines = self.stdout.splitlines()
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]


def run(command: list[object], deadline: float, env: dict[str, str] | None = None) -> Outcome:
    """Run a command, and kill it at `deadline`, which is a time of `time.monotonic`."""
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        return Outcome("", "", "there was no time left to start it")
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        try:
            status = subprocess.run(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=os.environ | (env or {}),
                timeout=seconds,
                check=False,
            ).returncode
            problem = f"it ended with status {status}" if status else None
        except subprocess.TimeoutExpired:
            problem = f"it was stopped after {seconds:.0f} s"
        except OSError as error:
            problem = f"it could not be started: {error}"
        stdout.seek(0)
        stderr.seek(0)
        return Outcome(
            stdout.read().decode(errors="replace"), stderr.read().decode(errors="replace"), problem
        )
