"""Faults that the self-test injects. No other folder knows of them."""
