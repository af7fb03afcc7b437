"""The variables in which a script counts its epochs. With no loader, nothing else shows where one ends."""

from __future__ import annotations

import re

from suite import callers

NAME = re.compile(r"(?i)((cur|current|i)_?)?(e|ep|epo|epoch|pass)(_?(i|id|idx|index|no|number))?")


def counters() -> dict[str, int]:
    found: dict[str, int] = {}
    for frame in callers.stack():
        code = frame.f_code
        if names := list(filter(NAME.fullmatch, code.co_varnames + code.co_cellvars + code.co_names)):
            held = frame.f_locals
            found |= {name: held[name] for name in names if type(held.get(name)) is int}
    return found
