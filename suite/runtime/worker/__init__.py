"""The entry points of the processes that import Paddle."""
