"""Runs one generated program and its tests, inside the sandbox.

The job arrives as JSON on standard input, from `interpreter.rs`. That file reads the outcome from
standard error: the line "started", and then either the job's proof of success or an error message.
"""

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


def load_module(name: str, source: str) -> ModuleType:
    """Builds a helper module from its source, since the sandbox has no file to import it from."""
    module = ModuleType(name)
    exec(compile(source, name, "exec"), vars(module))
    return module


def parse_program(source: str) -> "list[ast.stmt]":
    """Returns the statements, without a usage example at the end that the token limit cut off."""
    try:
        return ast.parse(source).body
    except SyntaxError as error:
        lines = source.split("\n")
        top_level_lines = [
            index for index, line in enumerate(lines[: error.lineno]) if line[:1].strip()
        ]
        if len(top_level_lines) < 2 or any("def " in line for line in lines[top_level_lines[-1] :]):
            raise
        return ast.parse("\n".join(lines[: top_level_lines[-1]])).body


def execute(statements: "Sequence[ast.stmt]", namespace: "dict[str, Any]") -> None:
    exec(compile(ast.Module(list(statements), []), "solution", "exec"), namespace)


def run_reply(stub: str, code: str, namespace: "dict[str, Any]") -> None:
    """Runs a reply, which is either the body of the function in `stub` or a whole program."""
    is_function_body = code.lstrip("\r\n")[:1].isspace()
    execute(parse_program("" if is_function_body else stub), namespace)
    source = stub + code if is_function_body else code
    # This is where `inspect` and tracebacks look for it.
    linecache.cache["solution"] = (len(source), None, source.splitlines(keepends=True), "solution")
    program = parse_program(source)
    definition_ends = [
        index + 1 for index, statement in enumerate(program) if isinstance(statement, DEFINITIONS)
    ]
    end = max(definition_ends, default=len(program))
    execute(program[:end], namespace)
    try:
        execute(program[end:], namespace)
    except (Exception, SystemExit) as error:
        # Models like to end with examples of their own, and a wrong one does not fail the answer.
        # An example that hits a limit of the sandbox does.
        if isinstance(error, (OSError, MemoryError)) and not isinstance(error, FileNotFoundError):
            raise


def main() -> None:
    job = json.load(sys.stdin)
    # Standard error is kept for the outcome. What the program writes there goes to standard output.
    report_fd = os.dup(2)
    os.dup2(1, 2)
    if "TEMPER_BROKER" in os.environ:
        load_module("stdlib_shims", job["stdlib_shims"]).install(int(os.environ["TEMPER_BROKER"]))
    comparison_guard = load_module("comparison_guard", job["comparison_guard"])
    os.environ.clear()
    _thread.stack_size(THREAD_STACK_BYTES)
    random.seed(0)
    namespace = vars(sys.modules.setdefault("solution", ModuleType("solution")))
    try:
        # An error before "started" is written counts against the tests, not the program.
        tests = ast.parse(job["tests"])
        execute([statement for statement in tests.body if isinstance(statement, IMPORTS)], {})
        os.write(report_fd, b"started\n")
        run_reply(job["stub"], job["code"], namespace)
        comparison_guard.run_tests(tests, namespace)
        # An exit status would prove nothing, since the program can exit before its tests.
        outcome = job["proof"]
    except BaseException as error:
        outcome = f"{type(error).__name__}: {error}"[:300]
    os.write(report_fd, outcome.encode(errors="replace"))
    os._exit(0)


main()
