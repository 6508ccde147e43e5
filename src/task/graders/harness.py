"""Runs one program and its tests. Temper reads the outcome from standard error."""

import _thread
import ast
import json
import linecache
import os
import random
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

IMPORTS = (ast.Import, ast.ImportFrom)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# Each thread's stack counts as memory, and the usual 8 MiB would leave room for only a hundred.
THREAD_STACK_BYTES = 2 << 20


def load(name: str, source: str) -> ModuleType:
    """A module of the harness. The sandbox has no file to import it from."""
    module = ModuleType(name)
    exec(compile(source, name, "exec"), vars(module))
    return module


def parse(source: str) -> "list[ast.stmt]":
    """The statements, less an example at the end that the limit on tokens cut off."""
    try:
        return ast.parse(source).body
    except SyntaxError as error:
        lines = source.split("\n")
        starts = [at for at, line in enumerate(lines[: error.lineno]) if line[:1].strip()]
        if len(starts) < 2 or any("def " in line for line in lines[starts[-1] :]):
            raise
        return ast.parse("\n".join(lines[: starts[-1]])).body


def run(statements: "Sequence[ast.stmt]", names: "dict[str, Any]") -> None:
    exec(compile(ast.Module(list(statements), []), "solution", "exec"), names)


def run_reply(stub: str, code: str, names: "dict[str, Any]") -> None:
    is_body = code.lstrip("\r\n")[:1].isspace()
    run(parse("" if is_body else stub), names)
    source = stub + code if is_body else code
    # This is where `inspect` and tracebacks look for it.
    linecache.cache["solution"] = (len(source), None, source.splitlines(keepends=True), "solution")
    program = parse(source)
    ends = [at + 1 for at, statement in enumerate(program) if isinstance(statement, DEFINITIONS)]
    end = max(ends, default=len(program))
    run(program[:end], names)
    try:
        run(program[end:], names)
    except (Exception, SystemExit) as error:
        # Models like to end with examples of their own, and a wrong one is no fault of the answer.
        # One that meets a limit of the sandbox is.
        if isinstance(error, (OSError, MemoryError)) and not isinstance(error, FileNotFoundError):
            raise


def main() -> None:
    job = json.load(sys.stdin)
    report = os.dup(2)
    os.dup2(1, 2)
    if "TEMPER_BROKER" in os.environ:
        load("stand_ins", job["stand_ins"]).install(int(os.environ["TEMPER_BROKER"]))
    comparisons = load("comparisons", job["comparisons"])
    os.environ.clear()
    _thread.stack_size(THREAD_STACK_BYTES)
    random.seed(0)
    names = vars(sys.modules.setdefault("solution", ModuleType("solution")))
    try:
        # What fails before the word is written is a fault of the tests, not of the program.
        tests = ast.parse(job["tests"])
        run([statement for statement in tests.body if isinstance(statement, IMPORTS)], {})
        os.write(report, b"started\n")
        run_reply(job["stub"], job["code"], names)
        comparisons.run_tests(tests, names)
        # An exit status would prove nothing, since the program can exit before its tests.
        outcome = job["proof"]
    except BaseException as error:
        outcome = f"{type(error).__name__}: {error}"[:300]
    os.write(report, outcome.encode(errors="replace"))
    os._exit(0)


main()
