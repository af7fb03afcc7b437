"""The optimizer that a case's config describes, the same for ranks and reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from suite.errors import UsageError, suggestion
from suite.schema.case import Optimizer


def create(
    config: Optimizer, parameters: list[Any], clip: Callable[[float], Any] = paddle.nn.ClipGradByGlobalNorm
) -> Any:
    if config.name not in paddle.optimizer.__all__:
        hint = suggestion(config.name, paddle.optimizer.__all__)
        raise UsageError(f"optimizer.name is {config.name}, which paddle.optimizer lacks.{hint}")
    if config.name == "LBFGS":
        raise UsageError("optimizer.name is LBFGS, which takes its own forward passes. Try it with model=script.")
    trainable = [parameter for parameter in parameters if not parameter.stop_gradient]
    try:
        kind = getattr(paddle.optimizer, config.name)
        return kind(learning_rate=_rate(config), parameters=trainable, **options(config, trainable, clip))
    except (TypeError, ValueError) as error:
        raise UsageError(f"optimizer.options: {error}") from None


def options(
    config: Optimizer, trainable: list[Any], clip: Callable[[float], Any] = paddle.nn.ClipGradByGlobalNorm
) -> dict[str, Any]:
    found = {name: _single(value) for name, value in config.options.items()}
    if config.name == "AdamW":
        decayed = {parameter.name for parameter in trainable if len(parameter.shape) > 1}  # not biases or norms
        found |= {"weight_decay": _single(config.weight_decay), "apply_decay_param_fun": decayed.__contains__}
    elif config.weight_decay:
        found["weight_decay"] = _single(config.weight_decay)
    if config.clip is not None:
        found["grad_clip"] = clip(_single(config.clip))
    return found


def _single(value: Any) -> Any:
    """A static program stores scalars as float32, and a float64 reference must be given the same ones."""
    return float(np.float32(value)) if isinstance(value, float) else value


def _rate(config: Optimizer) -> Any:
    if not config.warmup and config.decay == 1:
        return _single(config.lr)

    def rate(step: int) -> float:
        warm = min(1.0, (step + 1) / (config.warmup + 1))
        return _single(config.lr * warm * config.decay ** max(0, step - config.warmup))

    return paddle.optimizer.lr.LambdaDecay(1.0, rate)


def schedule(optimizer: Any) -> Any | None:
    rate = optimizer._learning_rate
    return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


def learning_rate(optimizer: Any) -> float:
    scheduler = schedule(optimizer)
    return float(scheduler() if scheduler else optimizer._learning_rate)


def advance(optimizer: Any) -> None:
    """Move the schedule, if there is one, to the next step."""
    if scheduler := schedule(optimizer):
        scheduler.step()
