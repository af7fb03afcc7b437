"""Watching a script whose steps are runs of static programs."""
