"""The kinds of things that a trace summarises."""

from __future__ import annotations

from suite.schema.record import Summary

RATE = "learning rate"
BESIDE_TRAINING = "extra", "evaluation", "metric", "saved"
"""Layers that no optimizer owns, outputs in evaluation mode, logged numbers, and what `paddle.save` was given."""
UNDIGESTED = RATE, *BESIDE_TRAINING
"""No step's digest covers these, so they are compared even where the digests agree."""
_STATE = "optimizer state"
_ORDER = "data", "loss", "gradient", RATE, "update", _STATE, "buffer", *BESIDE_TRAINING
_SUBJECTS = {
    "buffer": "the buffer {}",
    "extra": "{}, which no optimizer owns,",
    "evaluation": "the output of {} in evaluation mode",
    "metric": "the logged number {}",
    "saved": "the saved {}",
}
FIRST_SIGN = 1
"""What the first projection multiplies a tensor's first element by."""


def split(label: str) -> tuple[str, str]:
    """The kind and the name."""
    kind = RATE if label.startswith(RATE) else label.partition(" ")[0]
    return kind, label[len(kind) + 1 :]


def position(kind: str) -> int:
    """Within a step, causes come before their effects."""
    return _ORDER.index(kind if kind in _ORDER else _STATE)


def subject(kind: str, name: str) -> str:
    return _SUBJECTS.get(kind, f"the {kind} of {{}}").format(name) if name else f"the {kind}"


def is_number(kind: str, summary: Summary) -> bool:
    """Whether it stands for one number, which is then reported in place of a norm."""
    return kind in UNDIGESTED and abs(abs(summary.first) - summary.norm) <= 1e-6 * summary.norm


def value(kind: str, summary: Summary) -> float:
    """The number with its sign, or else the norm."""
    negative = kind != RATE and is_number(kind, summary) and summary.first * FIRST_SIGN < 0
    return -summary.norm if negative else summary.norm
