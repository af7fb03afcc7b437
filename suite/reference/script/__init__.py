"""A script is its own reference: copies of it run alone, on the run's weights and batches."""
