"""`model=runner`: a file written for the harness of Paddle's own distributed tests."""

from suite.programs.runner.loading import Runner

__all__ = ["Runner"]
