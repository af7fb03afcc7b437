"""A factor by which every tensor of a kind is off. It is one fault, so a headline names it once."""

from __future__ import annotations

import math

from suite.checks import limits
from suite.record import Comparison, Record

EVERY = {"gradient": "every gradient", "reduced gradient": "every gradient", "update": "every weight's update"}
MULTIPLE = "times the reference"
"""What the reference's hint says of a tensor that is a multiple of its own."""


def shared(record: Record, check: str, step: int | None) -> str | None:
    """As in `every gradient is 0.50 times the reference`."""
    alike = [each for each in record.comparisons if (each.check, each.step) == (check, step) and each.kind in EVERY]
    real = [each for each in alike if not limits.is_noise(each) and (each.norm or each.distance)]
    lead = next((each for each in real if MULTIPLE in each.hint), None)
    if lead is None or len(real) < 2 or not all(_agrees(each, lead) for each in real):
        return None
    return f"{EVERY[lead.kind]} {lead.hint}"


def _agrees(comparison: Comparison, lead: Comparison) -> bool:
    """The hint on a single number gives its value, and no factor."""
    as_far = math.isclose(limits.error(comparison), limits.error(lead), rel_tol=0.01)
    return comparison.hint == lead.hint or (comparison.size == 1 and as_far)
