"""Hydra's and OmegaConf's errors, as one line that names the key."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from omegaconf.errors import OmegaConfBaseException

from suite.errors import suggestion


def explained(error: Exception, keys: Callable[[], list[str]]) -> str:
    first = str(error).strip().partition("\n")[0]
    if unknown := re.match(r"Could not override '(.*?)'", first):
        return f"{unknown[1]} is not a config key.{suggestion(unknown[1], keys())}"
    if name := re.search(r"Interpolation key '([A-Z_][A-Z_\d]*)' not found", str(error)):
        return f"${{{name[1]}}} is not a config key. For the environment's variable, write ${{oc.env:{name[1]}}}."
    cause: Any = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    if key := getattr(cause, "full_key", None):
        problem = str(cause).splitlines()[0]
        return f"{key} is required." if problem.startswith("Missing mandatory") else f"{key}: {problem}."
    return " ".join(str(error).split())[:400]
