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


def _restore(owner: Any, name: str, original: Any) -> None:
    if original is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, original)


def look_alike(module: Any, name: str, around: Function) -> type:
    """For a built-in class, whose constructor cannot be patched. It accepts that one's instances as its own."""
    kind = getattr(module, name)

    class Meta(type(kind)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, kind) if cls is made else type.__instancecheck__(cls, instance)

    def construct(instance: Any, /, *arguments: Any, **options: Any) -> None:
        around(kind.__init__, instance, *arguments, **options)

    made = Meta(name, (kind,), {"__init__": construct, "__module__": module.__name__})
    return made


class Builtin:
    """Like the function that it replaces, and unlike one written in Python, it does not become a method in a class."""

    def __init__(self, original: Function, replacement: Function) -> None:
        functools.update_wrapper(self, original)
        self._replacement, self._name = replacement, original.__name__

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._replacement(*arguments, **options)

    def __reduce__(self) -> str:
        return self._name


class Patches:
    """Changes made for one purpose. They last until the end of a `with` block or, without one, of the process."""

    def __init__(self, purpose: str) -> None:
        self._purpose = purpose
        self._originals: list[tuple[Any, str, Any]] = []
        self._wrappers: set[int] = set()
        self.lifted = False

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._originals:
            _restore(*self._originals.pop())

    def lift(self) -> None:
        """Take the wrappers away in mid-run. One that other code has imported or wrapped lets calls through."""
        self.lifted = True
        for owner, name, original in reversed(self._originals):
            outer: Any = vars(owner).get(name)
            if id(outer) in self._wrappers:
                _restore(owner, name, outer.__wrapped__ if inspect.isfunction(original) else original)
            else:
                self._leave_out(outer)

    def _leave_out(self, outer: Any) -> None:
        """From beneath the wrappers of other patches."""
        while inspect.isfunction(outer) and (inner := getattr(outer, "__wrapped__", None)):
            if id(inner) in self._wrappers:
                vars(outer)["__wrapped__"] = inner.__wrapped__
                return
            outer = inner

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._originals.append((owner, name, vars(owner).get(name, _ABSENT)))
        named = owner if inspect.isclass(owner) or inspect.ismodule(owner) else type(owner)
        _made[self._purpose].add(f"{named.__name__}.{name}")
        setattr(owner, name, value)

    def around(self, owner: Any, name: str) -> Callable[[Function], Function]:
        """Replace a function or method with the decorated one, which is given the original first."""

        def install(wrapper: Function) -> Function:
            def replacement(*arguments: Any, **options: Any) -> Any:
                original = replacement.__wrapped__  # type: ignore[attr-defined]
                return original(*arguments, **options) if self.lifted else wrapper(original, *arguments, **options)

            self.wrap(owner, name, replacement)
            return wrapper

        return install

    def wrap(self, owner: Any, name: str, replacement: Function) -> None:
        """As `around`, with one call less, for a replacement that calls its own `__wrapped__`, and heeds `lifted`."""
        self._wrappers.add(id(replacement))
        self.set(owner, name, functools.wraps(getattr(owner, name))(replacement))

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
