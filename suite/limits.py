"""Moved to `suite.checks.limits`."""

from suite.checks.limits import FLOOR, SMALL_LOSS, error, is_noise

__all__ = ["FLOOR", "SMALL_LOSS", "error", "is_noise"]
