"""Finds the first commit, or the first Paddle build, at which a case fails."""
