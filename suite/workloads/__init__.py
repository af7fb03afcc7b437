"""A case's model, optimizer and data, which the ranks and the reference build alike."""
