"""Errors that end a command or a case with a message and no traceback."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """Bad usage, config or input: exit 2."""


class CannotJudgeError(Exception):
    """Something other than the code under test is in the way: exit 3."""


class UnsupportedError(Exception):
    """This model, strategy, device and Paddle build cannot work together."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, with a leading space, or nothing."""
    folded = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), folded, n=1)
    return f" Did you mean {folded[near[0]]}?" if near else ""
