"""What the folders pass to each other, as frozen dataclasses, with their files and migrations."""
