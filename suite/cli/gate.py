"""`suite gate`: `suite run` over a matrix, with baselines required."""

from suite.cli import run


def main(arguments: list[str]) -> int:
    return run.sweep("gate", arguments, defaults=["matrix=smoke"], missing="error")
