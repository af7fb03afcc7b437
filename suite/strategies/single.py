"""One eager process, with no process group."""

from suite.strategies.eager import Eager


class Single(Eager):
    pass
