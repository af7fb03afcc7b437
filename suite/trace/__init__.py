"""What a run shows of itself at each step, whichever program it is: typed tensors, and where each one lies."""
