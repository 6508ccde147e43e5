"""The check's one report, in Markdown."""

import time
from pathlib import Path

from commands import Outcome

# The end of a failed command's messages is kept, since that is where its error stands.
MAX_MESSAGE_LINES = 40


class Report:
    """It is written anew after every addition, so a check that is killed still leaves it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.started = time.monotonic()
        self.failures: list[str] = []
        self.paragraphs: list[str] = []
        self.write("**The check has not finished.**")

    def write(self, verdict: str) -> None:
        text = "\n\n".join(["# Temper's GPU check", verdict, *self.paragraphs])
        self.path.write_text(text + "\n", encoding="utf-8")

    def add(self, paragraph: str) -> None:
        print(paragraph, end="\n\n", flush=True)
        self.paragraphs.append(paragraph)
        self.write("**The check has not finished.**")

    def add_heading(self, title: str) -> None:
        self.add(f"## {title}")

    def add_table(self, header: list[str], rows: list[list[str]]) -> None:
        lines = [header, ["---"] * len(header), *rows]
        self.add("\n".join(f"| {' | '.join(line)} |" for line in lines))

    def add_failure(self, name: str, problem: str, messages: str = "") -> None:
        self.failures.append(name)
        self.add(f"**`{name}` failed:** {problem}.")
        if lines := messages.strip().splitlines()[-MAX_MESSAGE_LINES:]:
            self.add("\n".join(f"    {line}" for line in lines))

    def check_outcome(self, name: str, outcome: Outcome) -> None:
        if outcome.problem:
            self.add_failure(name, outcome.problem, outcome.stderr)

    def finish(self) -> None:
        names = ", ".join(f"`{name}`" for name in self.failures)
        verdict = f"**Failed: {names}.**" if self.failures else "**Every check passed.**"
        verdict += f" The check took {time.monotonic() - self.started:.0f} s."
        self.write(verdict)
        print(f"{verdict}\nThe report is in {self.path}.")
