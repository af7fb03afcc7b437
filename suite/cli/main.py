"""The `suite` command. Each command's module is imported only when it is asked for, which keeps `--help` quick."""

from __future__ import annotations

import argparse
import errno
import gc
import importlib
import re
import sys
import traceback
import warnings
from typing import NoReturn

from suite.cli import stale, surroundings
from suite.config.command_line import as_overrides
from suite.errors import CannotJudgeError, UsageError, suggestion
from suite.redaction import concealed, redacted

COMMANDS = {
    "run": "run cases, check them and log them to MLflow; -m sweeps",
    "gate": "the same over a matrix, with baselines required",
    "check": "judge a stored run again, without training",
    "baseline": "promote, export, list and revoke baselines",
    "selftest": "inject known faults, and show that the gate catches them",
    "doctor": "report what works on this machine",
    "virtual": "run any script or unittest file on the virtual device, and exit as it does",
    "init": "write a matrix and a CI workflow, for the command after -- or for an example model",
    "ui": "serve the store's pages on loopback",
    "upload": "send results that missed the store",
    "history": "show step time, memory and loss over commits",
    "bisect": "find the commit or Paddle build at fault",
}
WRITE_REPORTS = "run", "gate", "check"
TAKE_A_COMMAND = "run", "gate", "bisect", "init"
ONLY_SHOWS = re.compile(r"(-[hci]|--help|--hydra-help|--cfg|--info)(=|$)")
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
    surroundings.leave_ascii()
    stdout, _ = map(surroundings.outlet, ("stdout", "stderr"))
    warnings.simplefilter("ignore")
    gc.set_threshold(100_000)  # start-up is mostly imports, which make objects and no garbage
    status = _status(sys.argv[1:])
    # A reader that left, as `head` does, or a terminal that closed, did not want the rest. A full disk did.
    if stdout and stdout.error and stdout.error.errno not in (errno.EPIPE, errno.EIO):
        status = _complain(f"Standard output cannot be written: {stdout.error.strerror}.", status or 3)
    gc.freeze()
    sys.exit(status)


def _status(arguments: list[str]) -> int:
    concealed(arguments)  # finds the secrets that a complaint would repeat
    try:
        return _dispatch(*arguments) if arguments else _dispatch("--help") or 2
    except UsageError as error:
        return _complain(str(error), 2)
    except (CannotJudgeError, OSError) as error:
        return _complain(str(error) if surroundings.working_directory() else surroundings.NO_WORKING_DIRECTORY, 3)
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
    if command in TAKE_A_COMMAND:
        arguments = tuple(as_overrides(arguments))
    if (command in WRITE_REPORTS or command not in COMMANDS) and not any(map(ONLY_SHOWS.match, arguments)):
        stale.clear_typed(list(arguments))
    if command not in COMMANDS:
        raise UsageError(f"{command} is not a command.{suggestion(command, COMMANDS)} See `suite --help`.")
    surroundings.require_usable(list(arguments))
    status: int = importlib.import_module(f"suite.cli.{command}").main(list(arguments))
    return status


def _complain(message: str, status: int) -> int:
    print(f"suite: {redacted(message)}", file=sys.stderr)
    return status
