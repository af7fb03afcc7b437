"""What only a script needs watched: it says nothing of its steps, its model or its data."""
