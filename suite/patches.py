"""The one way in which the suite changes Paddle. Every change can be undone, and is on record for the report."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
_ABSENT = object()
_made: defaultdict[str, set[str]] = defaultdict(set)


def made() -> dict[str, list[str]]:
    """What this process has patched so far, by purpose."""
    return {purpose: sorted(targets) for purpose, targets in _made.items()}


class Patches:
    """Changes made for one purpose. They last until the end of a `with` block or, without one, of the process."""

    def __init__(self, purpose: str) -> None:
        self._purpose = purpose
        self._originals: list[tuple[Any, str, Any]] = []

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._originals:
            owner, name, original = self._originals.pop()
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._originals.append((owner, name, vars(owner).get(name, _ABSENT)))
        named = owner if inspect.isclass(owner) or inspect.ismodule(owner) else type(owner)
        _made[self._purpose].add(f"{named.__name__}.{name}")
        setattr(owner, name, value)

    def around(self, owner: Any, name: str) -> Callable[[Function], Function]:
        """Replace a function or method with the decorated one, which is given the original first."""

        def install(wrapper: Function) -> Function:
            original = getattr(owner, name)

            @functools.wraps(original)
            def replacement(*arguments: Any, **options: Any) -> Any:
                return wrapper(original, *arguments, **options)

            self.set(owner, name, replacement)
            return wrapper

        return install

    def before(self, owner: Any, name: str) -> Callable[[Callable[[], None]], None]:
        def install(action: Callable[[], None]) -> None:
            @self.around(owner, name)
            def _(original: Function, /, *arguments: Any, **options: Any) -> Any:
                action()
                return original(*arguments, **options)

        return install

    def after(self, owner: Any, name: str) -> Callable[[Callable[[], None]], None]:
        def install(action: Callable[[], None]) -> None:
            @self.around(owner, name)
            def _(original: Function, /, *arguments: Any, **options: Any) -> Any:
                result = original(*arguments, **options)
                action()
                return result

        return install
