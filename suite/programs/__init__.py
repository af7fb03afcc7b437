"""What runs on the ranks: a training loop for each built-in strategy, users' scripts, and Paddle's test files."""
