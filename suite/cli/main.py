"""The `suite` command. Each command's module is imported only when it is asked for, which keeps `--help` quick."""

from __future__ import annotations

import argparse
import gc
import importlib
import sys
import traceback
import warnings
from typing import NoReturn

from suite.errors import CannotJudgeError, UsageError, suggestion

COMMANDS = {
    "run": "run cases, check them and log them to MLflow; -m sweeps",
    "gate": "the same over a matrix, with baselines required",
    "check": "judge a stored run again, without training",
    "baseline": "promote, export, list and revoke baselines",
    "selftest": "inject known faults, and show that the gate catches them",
    "doctor": "report what works on this machine",
    "init": "write an example model, a matrix and a CI workflow",
    "ui": "serve the store's pages on loopback",
    "upload": "send results that missed the store",
    "history": "show step time, memory and loss over commits",
    "bisect": "find the commit or Paddle build at fault",
}
HELP = """usage: suite COMMAND [ARGUMENT ...]

A merge gate for PaddlePaddle distributed training.

{commands}

`suite COMMAND --help` says more. Exit status: 0 pass, 1 regression, 2 bad input, 3 could not judge."""


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str | None = None, **options: object) -> None:
        named = {"prog": f"suite {command}", "description": COMMANDS[command]} if command else {}
        super().__init__(**named | options)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def with_out_flag(arguments: list[str]) -> list[str]:
    """`out=DIR`, as `suite run` takes it, for a command whose flag is `--out`."""
    return [f"--{each}" if each.startswith("out=") else each for each in arguments]


def main() -> NoReturn:
    warnings.simplefilter("ignore")
    gc.set_threshold(100_000)  # start-up is mostly imports, which make objects and no garbage
    status = _status(sys.argv[1:])
    gc.freeze()
    sys.exit(status)


def _status(arguments: list[str]) -> int:
    try:
        return _dispatch(*arguments) if arguments else _dispatch("--help") or 2
    except UsageError as error:
        return _complain(str(error), 2)
    except (CannotJudgeError, OSError) as error:
        return _complain(str(error), 3)
    except KeyboardInterrupt:
        return _complain("Stopped by SIGINT.", 3)
    except Exception:
        return _complain(f"A fault in the suite itself.\n{traceback.format_exc()}", 3)


def _dispatch(command: str, *arguments: str) -> int:
    if command in ("-h", "--help"):
        print(HELP.format(commands="\n".join(f"  {name:<10}{does}" for name, does in COMMANDS.items())))
        return 0
    if command == "--version":
        print(importlib.import_module("importlib.metadata").version("paddle-regression-suite"))
        return 0
    if command not in COMMANDS:
        raise UsageError(f"{command} is not a command.{suggestion(command, COMMANDS)} See `suite --help`.")
    status: int = importlib.import_module(f"suite.cli.{command}").main(list(arguments))
    return status


def _complain(message: str, status: int) -> int:
    from suite.tracking.location import redacted

    print(f"suite: {redacted(message)}", file=sys.stderr)
    return status
