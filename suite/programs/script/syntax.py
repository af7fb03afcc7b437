"""Reading a running script's source, for what its calls do not show."""

from __future__ import annotations

import ast
import functools
from collections import defaultdict
from pathlib import Path
from types import FrameType


@functools.cache
def parsed(file: str) -> ast.Module:
    try:
        return ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])


def scope(frame: FrameType) -> ast.Module | ast.FunctionDef | None:
    """The module or function that a frame runs."""
    module, code = parsed(frame.f_code.co_filename), frame.f_code
    functions = (each for each in ast.walk(module) if isinstance(each, ast.FunctionDef) and each.name == code.co_name)
    around = (each for each in functions if each.lineno <= frame.f_lineno <= (each.end_lineno or 0))
    return module if code.co_name == "<module>" else next(around, None)


def name(node: ast.AST) -> str:
    """The last part of `a.b`, `a["b"]` or `b`."""
    if isinstance(node, ast.Subscript):
        return str(node.slice.value) if isinstance(node.slice, ast.Constant) else ""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def assigned(tree: ast.AST) -> defaultdict[str, list[ast.expr]]:
    """By name, the expressions that a variable is given, or that a function returns."""
    found: defaultdict[str, list[ast.expr]] = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                parts, values = getattr(target, "elts", [target]), getattr(node.value, "elts", [])
                for part, value in zip(parts, values if len(parts) > 1 else [node.value], strict=False):
                    found[name(part)].append(value)
        elif isinstance(node, ast.Dict):
            for key, value in zip(node.keys, node.values, strict=True):
                found[str(getattr(key, "value", ""))].append(value)
        elif isinstance(node, ast.FunctionDef):
            found[node.name] += [each.value for each in ast.walk(node) if isinstance(each, ast.Return) and each.value]
    found.pop("", None)
    return found
