"""`model=script`: an ordinary eager training script, watched from outside."""

from suite.programs.script.program import Script

__all__ = ["Script"]
