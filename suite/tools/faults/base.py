"""What every fault shares."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import paddle

from suite.capture.layers import Parameters
from suite.capture.reporter import Reporter
from suite.errors import UnsupportedError, UsageError
from suite.patches import Function, Patches
from suite.programs.program import Program

INJECTED = "the injected fault"
_patches = Patches(INJECTED)
around, before, after, put = _patches.around, _patches.before, _patches.after, _patches.set
SCALER = paddle.amp.GradScaler
"""Every built-in eager loop updates through one, so its `step` and `update` stand on either side of the update."""


@dataclass
class Fault(ABC):
    """Patches Paddle or the program on a rank, from outside. No check knows whether one is on."""

    step: int = 0
    """Where it begins."""
    rank: int = 1
    """Which rank has it, if only one does. The last, if there are fewer."""
    needs: ClassVar[Any] = Program

    def install(self, program: Program, reporter: Reporter) -> None:
        self.program: Any = program
        self.reporter = reporter
        self.inject()

    def admit(self, program: Program) -> None:
        """Refuse a case that lacks the step or the layer of the fault: it would pass, and prove nothing."""
        if self.step >= program.case.steps:
            raise UsageError(f"The fault begins at step {self.step}, so it needs steps of at least {self.step + 1}.")
        if not isinstance(program, self.needs):
            raise UnsupportedError(f"This fault cannot happen under strategy={program.case.strategy.name}.")

    @abstractmethod
    def inject(self) -> None: ...

    def once_begun(self, owner: Any, name: str) -> Callable[[Function], None]:
        """Like `around`, from the fault's step on."""

        def install(faulty: Function) -> None:
            @around(owner, name)
            def _(original: Function, /, *arguments: Any, **options: Any) -> Any:
                return faulty(original, *arguments, **options) if self.begun else original(*arguments, **options)

        return install

    @property
    def begun(self) -> bool:
        return self.reporter.step >= self.step

    @property
    def here(self) -> bool:
        return self.reporter.rank == min(self.rank, self.reporter.case.world_size - 1)

    @property
    def here_and_now(self) -> bool:
        return self.here and self.reporter.step == self.step

    @property
    def named(self) -> Parameters:
        """What this rank holds of the model, once an eager loop has begun."""
        return self.program.watch.inventory.tensors()

    def weight(self, name: str | None, named: Parameters | None = None) -> Any:
        """The named weight, or the model's last."""
        named = named or self.named
        return named[name] if name else [parameter for parameter in named.values() if not parameter.stop_gradient][-1]
