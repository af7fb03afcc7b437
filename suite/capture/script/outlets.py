"""The calls through which a script gives out numbers: loggers, streams, checkpoints and `paddle.metric`."""

from __future__ import annotations

import functools
import io
import logging
import numbers
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import paddle

from suite.capture.taps import Taps
from suite.patches import Function

LONGEST_TEXT = 2**14


class OutletListener:
    def logged(self, name: str, value: Any) -> None:
        """To VisualDL or MLflow."""

    def wrote(self, text: str) -> None:
        """Whole lines, to standard output, standard error or any handler of `logging`."""

    def saved(self, obj: Any, path: Any) -> None:
        pass

    def updated(self, metric: Any, given: Any) -> None:
        pass

    def measured(self, label: str, result: Any, metric: Any) -> None:
        """`metric` is None for the function `accuracy`."""


class Outlets:
    def __init__(self, *listeners: OutletListener) -> None:
        self._listeners, self._unfinished = listeners, ""

    def _tell(self, event: str, *arguments: Any) -> None:
        for listener in self._listeners[: 1 if self._detailed.patches.lifted else None]:
            getattr(listener, event)(*arguments)

    def install(self, taps: Taps, detailed: Taps) -> None:
        """A long run lifts the `detailed` taps, and from then on only the first listener hears anything."""
        self._taps, self._detailed = taps, detailed
        taps.precede(paddle, "save", lambda obj, path, *rest, **options: self._tell("saved", obj, path))
        taps.patches.around(paddle.metric, "accuracy")(functools.partial(self._measure, "paddle.metric.accuracy"))
        known = set()

        def new(kind: Any, *arguments: Any, **options: Any) -> Any:
            if kind not in known:
                known.add(kind)
                taps.patches.around(kind, "accumulate")(functools.partial(self._measure, ""))
                detailed.precede(kind, "update", lambda metric, *given, **_: self._tell("updated", metric, given))
            return object.__new__(kind)

        taps.patches.set(paddle.metric.Metric, "__new__", staticmethod(new))
        detailed.patches.around(logging.Logger, "callHandlers")(self._log)
        self._tap_streams()

    def _tap_streams(self) -> None:
        """The script may have put files of its own in their place. An object of its own passes its text on to one."""
        for stream in sys.stdout, sys.stderr:
            if isinstance(stream, io.TextIOWrapper) and "write" not in vars(stream):
                self._detailed.patches.around(stream, "write")(self._write)

    def _measure(self, label: str, original: Function, /, *arguments: Any, **options: Any) -> Any:
        result, metric = original(*arguments, **options), None if label else arguments[0]
        if self._taps.listening:
            self._tell("measured", label or type(metric).__name__, result, metric)
        return result

    def _log(self, handle: Function, /, logger: logging.Logger, record: logging.LogRecord) -> None:
        """Without what a handler adds, such as the time. What it then writes to a stream is not heard again."""
        if not self._hears_text:
            return handle(logger, record)
        with self._taps.inside("text"):
            try:
                text = record.getMessage()
            except Exception:  # `logging` reports it, and goes on
                text = ""
            self._tell("wrote", text)
            return handle(logger, record)

    def _write(self, write: Function, /, text: str) -> int:
        """`print` writes a line in pieces, and a progress bar begins each of its own with a carriage return."""
        written = write(text)
        if self._hears_text:
            if text.startswith("\r") or self._unfinished.startswith("\r"):
                self.flush()
            self._unfinished = (self._unfinished + text)[:LONGEST_TEXT]
            if text.endswith("\n"):
                self.flush()
        return written

    @property
    def _hears_text(self) -> bool:
        return self._taps.in_own_thread and not self._taps.is_in("text")

    def flush(self) -> None:
        text, self._unfinished = self._unfinished, ""
        if text:
            self._tell("wrote", text)

    def tap_loggers(self) -> None:
        """Those that the script has imported by now. Ranks import neither by themselves."""
        self._tap_streams()
        taps, logged = self._taps, functools.partial(self._tell, "logged")
        if hasattr(writer := sys.modules.get("visualdl.writer.writer"), "scalar"):
            # What `add_scalar` calls, since the script may already have taken hold of that method.
            taps.precede(writer, "scalar", lambda tag, value, *rest, **options: logged(str(tag), value))
        if client := getattr(sys.modules.get("mlflow.tracking.client"), "MlflowClient", None):
            taps.precede(client, "log_metric", lambda _, run_id, key, value, *r, **o: logged(str(key), value))
            taps.precede(client, "log_batch", self._logged_batch)

    def _logged_batch(self, client: Any, run_id: str, metrics: Any = (), *rest: Any, **options: Any) -> None:
        for metric in metrics:
            self._tell("logged", metric.key, metric.value)


def plain_numbers(saved: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Those of a checkpoint, such as its epoch and its schedule's position."""
    for key, value in saved.items() if isinstance(saved, Mapping) else ():
        if isinstance(value, numbers.Real):
            yield f"{prefix}{key}", value
        yield from plain_numbers(value, f"{prefix}{key}.")
