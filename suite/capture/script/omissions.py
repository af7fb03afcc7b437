"""Tells the controller when a rank goes on from exchanged gradients without an update.

All ranks do so alike while they accumulate. One that does so more often than the others has left an update out.
"""

from __future__ import annotations

import contextlib
from typing import Any

import paddle

from suite import callers
from suite.capture.reporter import Reporter
from suite.capture.taps import Taps
from suite.schema.messages import WentOn


class Omissions:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._armed = self._has_gradients = self._exchanged = self._forwarded = False

    def install(self, taps: Taps) -> None:
        taps.surround(paddle.optimizer.Optimizer, "clear_grad", "clearing", self._clearing)
        taps.surround(paddle.nn.Layer, "clear_gradients", "clearing", self._clearing)

    def _clearing(self, *arguments: Any, **options: Any) -> Any:
        self._went_on()
        self.updated()
        return contextlib.nullcontext()

    def forward(self) -> None:
        self._forwarded = True

    def wrapper_called(self, wrapper: paddle.DataParallel) -> None:
        if paddle.is_grad_enabled():
            self._armed = wrapper.grad_need_sync

    def backward(self) -> None:
        if self._armed:
            self._went_on()
        self._has_gradients, self._exchanged, self._armed = True, self._exchanged or self._armed, False
        self._forwarded = False

    def collective(self) -> None:
        """It may be the exchange itself, by hand, or a call that only some ranks make before their update."""
        self._went_on(surely=self._forwarded)
        self._exchanged = self._has_gradients

    def updated(self) -> None:
        self._has_gradients = self._exchanged = False

    def _went_on(self, surely: bool = True) -> None:
        if self._exchanged:
            self._reporter.control.send(WentOn(self._reporter.step, str(callers.line() or "an unknown line"), surely))
