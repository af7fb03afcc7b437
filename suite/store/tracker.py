"""The store, worked by one background thread: importing MLflow and uploading overlap with training."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from suite.errors import CannotJudgeError, UsageError
from suite.store import location

if TYPE_CHECKING:
    from suite.store.client import Store

T = TypeVar("T")


class Tracker:
    """Work is done in order. After the store's first failure, all later work fails at once."""

    def __init__(self, uri: str) -> None:
        self.uri, self._workdir = uri, Path.cwd()  # now, before Hydra takes a job elsewhere
        self.problem: str | None = None
        for name, value in location.DEFAULTS.items():
            os.environ.setdefault(name, value)
        self._work: queue.Queue[tuple[Callable[[Store], Any], Future[Any]]] = queue.Queue()
        self.opened = self.submit(lambda store: None)
        threading.Thread(target=self._serve, daemon=True).start()

    @classmethod
    def here(cls) -> Tracker:
        return cls(location.uri(Path.cwd()))

    def submit(self, work: Callable[[Store], T]) -> Future[T]:
        future: Future[T] = Future()
        self._work.put((work, future))
        return future

    def do(self, work: Callable[[Store], T]) -> T:
        """Raises CannotJudgeError if the store is out of reach."""
        return self.submit(work).result()

    def _serve(self) -> None:
        store = None
        while True:
            work, future = self._work.get()
            try:
                if self.problem:
                    raise CannotJudgeError(self.problem)
                if store is None:
                    from suite.store.client import Store

                    store = Store(self.uri, self._workdir)
                future.set_result(work(store))
            except (UsageError, CannotJudgeError) as error:
                future.set_exception(error)
            except Exception as error:
                cause = " ".join(str(error).split())[:300] or type(error).__name__
                self.problem = location.redacted(f"The store at {self.uri} cannot be used: {cause}")
                future.set_exception(CannotJudgeError(self.problem))
