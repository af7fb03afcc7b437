"""From what the user typed to validated cases, through Hydra."""
