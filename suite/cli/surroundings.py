"""What a command makes of where it is run: its locale, its output streams and its working directory."""

from __future__ import annotations

import io
import os
import sys
from pathlib import Path
from typing import Any

from suite.errors import UsageError

NO_WORKING_DIRECTORY = "The working directory has been deleted. Change to one that exists, or to its replacement."


def leave_ascii() -> None:
    """Start again in Python's UTF-8 mode, and pass that on: an ASCII locale can name no path in another script."""
    if sys.getfilesystemencoding() == "ascii":
        os.execve(sys.executable, [sys.executable, "-Xutf8", *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})


class Outlet(io.FileIO):
    """Output whose failure stops nothing: a sweep must still close its runs and write its reports."""

    error: OSError | None = None

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            self.error = error
            return len(content)


def outlet(name: str) -> Outlet | None:
    """Put one under `sys.stdout` or `sys.stderr`, unless that stream is closed or is the caller's own."""
    stream = getattr(sys, name)
    if stream is None or stream is not getattr(sys, f"__{name}__"):
        return None
    made = Outlet(stream.fileno(), "w", closefd=False)
    setattr(sys, name, io.TextIOWrapper(io.BufferedWriter(made), stream.encoding, "backslashreplace", None, True))
    return made


def working_directory() -> Path | None:
    try:
        return Path.cwd()
    except FileNotFoundError:
        return None


def require_usable(arguments: list[str]) -> None:
    if (here := working_directory()) is None:
        raise UsageError(NO_WORKING_DIRECTORY)
    for text in str(here), *arguments:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UsageError(
                f"{os.fsencode(text)!r} is not {sys.getfilesystemencoding()} text. Rename it, or set LC_ALL to a "
                "locale of its encoding."
            ) from None
