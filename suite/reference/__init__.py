"""The plain processes that repeat a run: no process group, and no strategy code."""
