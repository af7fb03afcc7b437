"""Errors of the virtual device that are more than a crash."""

from __future__ import annotations

import re

_KERNEL = [
    r"kernel with key \(virtual, .*, (?P<dtype>\w+)\) of kernel `(?P<name>\w+)` is not registered",
    r"The kernel `(?P<name>\w+)` is not registered",
    r"no kernels which are registered in the (?P<name>\w+) operator",
    r"Operator \(?(?P<name>\w+)\)? does not have kernel for",
    # A CPU kernel that only refuses to run.
    r"(?s)\(Un(?:implemented|available)\).*?\(at \S*/cpu/(?P<name>\w+)_kernel\.cc",
]


def lack(error: str) -> str:
    """What the device lacks, as a sentence, if the error is for want of something."""
    if own := re.search(r"The virtual device lacks [^.]*\.", error):
        return own[0]
    for found in filter(None, (re.search(pattern, error) for pattern in _KERNEL)):
        dtype = found.groupdict().get("dtype")
        return f"The virtual device lacks the kernel {found['name']}{f' for {dtype}' if dtype else ''}."
    return ""


def hazard(error: str) -> str:
    """What became of a rank, if the error is a race or a deadlock."""
    found = re.search(r"(Race|Deadlock) on the virtual device: (.*)\. \(at ", error)
    return f"met a {found[1].lower()}: {found[2]}" if found else ""


def disagreement(error: str) -> str:
    """The calls of both sides, if the error is that they do not match."""
    found = re.search(r"Ranks disagree on a collective: ([^.]*)", error)
    return found[1] if found else ""
