"""Making, storing and choosing baselines."""
