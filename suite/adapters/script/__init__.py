"""`model=script`: an ordinary eager training script, watched from outside."""

from suite.adapters.script.problem import Script

__all__ = ["Script"]
