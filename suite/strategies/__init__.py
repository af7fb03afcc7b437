"""One file per strategy, behind `suite.training.strategy.Strategy`."""
