"""What had gone wrong in a script when it was stopped, and would have set its exit status at its end."""

from __future__ import annotations

import ast
import contextlib
import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from suite import callers
from suite.programs.script import syntax

OUTCOME = re.compile(r"(?i)fail|err|status|code|succe|passed|problem|bad|broken|(^|_)(ok|rc|ret)$")
PURE = {"len": len, "bool": bool, "int": int, "min": min, "any": any, "all": all}


class Failures:
    """Read off the stack, on which a test runner waits for the test that trains."""

    def __init__(self, frame: FrameType | None) -> None:
        frames = [each for each, _ in traceback.walk_stack(frame)]
        kinds = [("unittest.result", "TestResult"), ("pytest", "Session")]
        runners = tuple(getattr(sys.modules[module], name) for module, name in kinds if module in sys.modules)
        held = (value for each in frames for value in list(each.f_locals.values()))
        self._runners = {id(value): value for value in held if issubclass(type(value), runners)}
        counted = (why for each in filter(callers.is_users, frames) for why in _counted(each))
        self.earlier = next(self._tests(), "") or next(counted, "")

    @property
    def later(self) -> str:
        """An assertion that failed once the runner had swallowed the stop. It may rest on the test that was stopped."""
        return next((each for each in self._tests() if "Assert" in each or ": assert" in each), "")

    def _tests(self) -> Iterator[str]:
        for runner in self._runners.values():
            if hasattr(runner, "testsfailed"):
                stats = getattr(runner.config.pluginmanager.get_plugin("terminalreporter"), "stats", {})
                reports = [*stats.get("failed", ()), *stats.get("error", ())]
                yield from (f"the test {each.nodeid} failed{_cause(each.longreprtext)}" for each in reports)
                yield from ["a test failed"] * bool(runner.testsfailed)
            else:
                failed = [*runner.failures, *runner.errors]
                yield from (f"the test {test.id()} failed{_cause(text)}" for test, text in failed)
                yield from (f"the test {test.id()} passed unexpectedly" for test in runner.unexpectedSuccesses)


def _cause(report: str) -> str:
    """Pytest marks the exception's lines. In Python's own traceback, it is the first that is not indented."""
    lines = report.splitlines()
    marked = [line[1:] for line in lines if line.startswith("E  ")]
    found = marked or [line for line in lines[1:] if line[:1].strip()]
    return f": {found[0].strip():.200}" if found else ""


def _counted(frame: FrameType) -> Iterator[str]:
    """For a script that keeps its own count, as in `sys.exit(1 if failures else 0)`.

    The variable is named for an outcome, has left a first value that means success, and is never given that again.
    """
    scope = syntax.scope(frame)
    for line, status in _exits(scope.body, [ast.Constant(True)]) if scope else ():
        names = {each.id for each in ast.walk(status) if isinstance(each, ast.Name)} - PURE.keys()
        calls_methods = any(isinstance(each, ast.Attribute) for each in ast.walk(status))
        if scope is None or line < frame.f_lineno or len(names) != 1 or calls_methods:
            continue
        name, code = names.pop(), compile(ast.fix_missing_locations(ast.Expression(status)), "", "eval")
        given = sorted(syntax.assigned(scope)[name], key=lambda value: value.lineno)
        if not OUTCOME.search(name):
            continue
        with contextlib.suppress(Exception):
            first, now = ast.literal_eval(given[0]), (frame.f_globals | dict(frame.f_locals))[name]
            reset = ast.dump(given[0]) in map(ast.dump, given[1:])
            if not reset and not eval(code, PURE | {name: first}) and eval(code, PURE | {name: now}):
                yield f"{name} was {now!r:.100}, for which it exits with an error at {callers.place(frame, line)}"


def _exits(body: list[ast.stmt], conditions: list[ast.expr]) -> Iterator[tuple[int, ast.expr]]:
    """Each line that ends the script, with an expression that is true if it does so with an error."""
    for statement in body:
        call: Any = getattr(statement, "exc" if isinstance(statement, ast.Raise) else "value", None)
        if isinstance(call, ast.Call) and call.args and syntax.name(call.func) in ("exit", "_exit", "SystemExit"):
            status = ast.Constant(True) if isinstance(call.args[0], ast.JoinedStr) else call.args[0]
            yield statement.lineno, ast.BoolOp(ast.And(), [*conditions, status])
        elif isinstance(statement, ast.Assert):
            yield statement.lineno, ast.BoolOp(ast.And(), [*conditions, ast.UnaryOp(ast.Not(), statement.test)])
        elif isinstance(statement, ast.Try):
            yield from _exits([*statement.body, *statement.finalbody], conditions)
        elif isinstance(statement, ast.If):
            tests = [] if "__name__" in ast.dump(statement.test) else [statement.test]
            yield from _exits(statement.body, [*conditions, *tests])
