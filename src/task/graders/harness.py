"""Runs one program and its tests. Temper reads the outcome from standard error."""

import ast
import json
import os
import random
import sys
from typing import Any


def main() -> None:
    job = json.load(sys.stdin)
    report = os.dup(2)
    os.dup2(1, 2)
    os.environ.clear()
    random.seed(0)
    os.write(report, b"started\n")
    try:
        program = ast.parse(job["program"])
        # Models like to end with examples of their own, which are no part of the answer.
        while program.body and isinstance(program.body[-1], (ast.Expr, ast.Assert)):
            program.body.pop()
        module: Any = sys.modules.setdefault("solution", type(sys)("solution"))
        exec(compile(program, "solution", "exec"), vars(module))
        exec(compile(job["tests"], "tests", "exec"), vars(module))
        # An exit status would prove nothing, since the program can exit before its tests.
        outcome = job["proof"]
    except BaseException as error:
        outcome = f"{type(error).__name__}: {error}"[:300]
    os.write(report, outcome.encode(errors="replace"))
    os._exit(0)


main()
