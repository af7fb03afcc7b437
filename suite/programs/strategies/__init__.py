"""The built-in training loops, with the helpers that cut a model up for them."""
