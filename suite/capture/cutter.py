"""Where a script's steps end. It cannot be asked, so that is read off its calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from suite.capture.inventory import Inventory


class Cutter:
    """A step ends once every trained weight has been updated, or else at the first forward pass after an update."""

    def __init__(self, inventory: Inventory, close: Callable[[], None]) -> None:
        self._inventory, self._close = inventory, close
        self._updated: set[str] = set()

    def close_if_updated(self) -> None:
        if self._updated:
            self._updated = set()
            self._close()

    @contextlib.contextmanager
    def update(self, optimizer: Any) -> Iterator[None]:
        names = self._inventory.trained(optimizer).keys()
        if self._updated & names:
            self.close_if_updated()
        yield
        self._updated |= names
        if self._updated >= self._inventory.trained().keys():
            self.close_if_updated()
