"""`model=runner`: a file written for the harness of Paddle's own distributed tests."""

from suite.programs.paddle_tests.loading import Runner

__all__ = ["Runner"]
