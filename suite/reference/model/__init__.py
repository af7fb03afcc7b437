"""The reference for a model that it can build itself."""
