"""What every fault shares."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from suite.errors import UnsupportedError, UsageError
from suite.training.loop import Loop
from suite.training.strategy import Strategy


@dataclass
class Fault(ABC):
    """Patches Paddle or the step loop on a rank, from outside. No check knows whether one is on."""

    step: int = 0
    """Where it begins."""
    rank: int = 1
    """Which rank has it, if only one does. The last, if there are fewer."""
    needs: ClassVar[type] = Strategy

    def install(self, strategy: Strategy, loop: Loop) -> None:
        self.strategy: Any = strategy
        self.loop = loop
        self.inject()

    def admit(self, strategy: Strategy) -> None:
        """Refuse a case that lacks the step or the layer of the fault: it would pass, and prove nothing."""
        if self.step >= strategy.case.steps:
            raise UsageError(f"The fault begins at step {self.step}, so it needs steps of at least {self.step + 1}.")
        if not isinstance(strategy, self.needs):
            raise UnsupportedError(f"This fault cannot happen under strategy={strategy.case.strategy.name}.")

    @abstractmethod
    def inject(self) -> None: ...

    @property
    def begun(self) -> bool:
        return self.loop.step >= self.step

    @property
    def here(self) -> bool:
        return self.loop.rank == min(self.rank, self.loop.case.world_size - 1)

    @property
    def here_and_now(self) -> bool:
        return self.here and self.loop.step == self.step

    def weight(self, name: str | None) -> Any:
        """The named weight, or the model's last."""
        named = self.strategy.named
        return named[name] if name else [parameter for parameter in named.values() if not parameter.stop_gradient][-1]


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a function or method with the decorated one, which is given the original first."""

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*arguments: Any, **options: Any) -> Any:
            return wrapper(original, *arguments, **options)

        setattr(owner, name, replacement)

    return replace


def before(owner: Any, name: str) -> Callable[[Callable[[], None]], None]:
    def attach(action: Callable[[], None]) -> None:
        @around(owner, name)
        def _(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            action()
            return original(*arguments, **options)

    return attach


def after(owner: Any, name: str) -> Callable[[Callable[[], None]], None]:
    def attach(action: Callable[[], None]) -> None:
        @around(owner, name)
        def _(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            result = original(*arguments, **options)
            action()
            return result

    return attach
