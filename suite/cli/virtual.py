"""`suite virtual`."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from suite.cli.main import Parser
from suite.errors import UsageError
from suite.runtime.launch.servers import BOOT, inherited

DEVICES = 16


def main(arguments: list[str]) -> NoReturn:
    """This process becomes the script's, which so gets its signals and gives its exit status."""
    parser = Parser("virtual", usage="suite virtual [--ranks N] [--python PATH] (FILE | -m MODULE) [ARGUMENT ...]")
    parser.add_argument("--ranks", type=int, metavar="N", help="start N ranks, through Paddle's launcher")
    parser.add_argument("--python", default=sys.executable, metavar="PATH", help="the interpreter, with its Paddle")
    first = _first_of_the_program(arguments)
    options, program = parser.parse_args(arguments[:first]), arguments[first:]
    if program in ([], ["-m"]):
        parser.error("give a file, or -m and a module")
    if program[0] != "-m" and not Path(program[0]).exists():
        raise UsageError(f"{program[0]} is not a file.")
    if options.ranks is not None and not 1 <= options.ranks <= DEVICES:
        raise UsageError(f"--ranks must be from 1 to {DEVICES}.")
    if not (python := shutil.which(options.python)):
        raise UsageError(f"--python {options.python} cannot be run.")
    os.execve(python, [python, str(BOOT), "on_virtual", str(options.ranks or 0), *program], inherited())


def _first_of_the_program(arguments: list[str]) -> int:
    """From there on nothing is this command's, not even --help or --."""
    at = 0
    while at < len(arguments) and arguments[at].startswith("-") and arguments[at] != "-m":
        at += 2 if arguments[at] in ("--ranks", "--python") else 1
    return at
