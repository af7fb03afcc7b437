"""Whose code is running, and at which line: the user's, a library's, Paddle's, or else Python's or the suite's."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

USER, LIBRARY, PADDLE, PYTHON, SUITE = range(5)
HOME = Path(__file__).parent
AS_USERS = "models/", "tools/selftest/scripts/"
"""The parts of the suite that stand for a user's code."""
INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)")
STANDARD = re.compile(rf"<frozen|{re.escape(sysconfig.get_path('stdlib'))}/|.*/lib/python3[^/]*/")
ON_BEHALF = "paddle.hapi.", "paddle.vision."
"""Parts of Paddle that take a script's data as it is, and make the tensors for it."""
CALLING_MACHINERY = "paddle/nn/layer/layers.py"
COMMUNICATION = "paddle/distributed/communication/"
"""Every collective passes through here, so its caller says more."""
LONGEST_SOURCE = 2**20
_folders: list[tuple[Path, Path]] = []
"""Those that hold the user's files, each with the one from which they are named."""
_paths: dict[str, str] = {}
"""By the names that have been given out."""


class Line(NamedTuple):
    """A place in the code. Of several, the least is the one that the reader can best act on."""

    owner: int
    """USER, LIBRARY or PADDLE."""
    file: str
    """A name that is the same on every machine."""
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def name_from(models: str, *roots: str | Path) -> None:
    """Once in each worker, with the case's version of the models, and each path to that of the repository."""
    _folders[:] = [(Path(models).resolve(), Path(models).resolve().parent)]
    _folders.extend((Path(root).resolve(), Path(root).resolve()) for root in roots)
    _name.cache_clear()
    _best_of.cache_clear()


@functools.cache
def owner(file: str, module: str = "") -> int:
    """`module` speaks for code that was generated, and has no file."""
    installed = INSTALLED.match(file)
    package = (installed[1] if installed else module.replace(".", "/")) + "/"
    paddle = getattr(sys.modules.get("paddle"), "__path__", ())
    if package.startswith("paddle/") or file.startswith(tuple(f"{each}/" for each in paddle)):
        return PADDLE
    if package.startswith("suite/") or file.startswith(f"{HOME}/"):
        within = package.removeprefix("suite/") if package.startswith("suite/") else file.removeprefix(f"{HOME}/")
        return USER if within.startswith(AS_USERS) else SUITE
    return LIBRARY if installed else PYTHON if STANDARD.match(file) else USER


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def owner_of(frame: FrameType) -> int:
    return owner(frame.f_code.co_filename, module_of(frame))


@functools.cache
def _is_users(file: str, module: str) -> bool:
    return module.startswith(ON_BEHALF) or (owner(file, module) <= LIBRARY and module.partition(".")[0] != "numpy")


def is_users(frame: FrameType) -> bool:
    """A script's or one of its libraries'."""
    return _is_users(frame.f_code.co_filename, module_of(frame))


def is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return bool(file) and _is_users(file, kind.__module__)


def outwards() -> Iterator[FrameType]:
    """Every frame, the nearest first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def stack() -> Iterator[FrameType]:
    """The user's frames, the nearest first."""
    return filter(is_users, outwards())


def nearest(*through: str) -> FrameType | None:
    """The first frame that lies outside the suite and these packages, if it is the user's."""
    frame: FrameType | None = sys._getframe(1)
    while frame:  # plainly, since Paddle's layers ask for CUDA at every call
        file, module = frame.f_code.co_filename, frame.f_globals.get("__name__") or ""
        if owner(file, module) != SUITE and module.partition(".")[0] not in through:
            return frame if _is_users(file, module) else None
        frame = frame.f_back
    return None


def place(frame: FrameType, number: int | None = None) -> str:
    return f"{Path(frame.f_code.co_filename).name}:{number or frame.f_lineno}"


def places(most: int | None = None) -> tuple[str, ...]:
    """The user's lines that led to this call, the nearest first."""
    return tuple(map(place, itertools.islice(stack(), most)))


def line(constructing: object = None) -> Line | None:
    """The nearest of the user's, else of a library's, else of Paddle's, but not in `constructing`'s constructors."""
    frame: FrameType | None = sys._getframe(1)
    passed = []
    while frame:  # plainly, since a long run asks at every step
        code = frame.f_code
        is_own = constructing is not None and code.co_name == "__init__" and frame.f_locals.get("self") is constructing
        if _name(code.co_filename) and not is_own:
            passed.append((code.co_filename, frame.f_lineno))
            if owner(code.co_filename) == USER:
                break
        frame = frame.f_back
    return _best_of(*passed)


@functools.lru_cache(4096)
def _best_of(*places: tuple[str, int]) -> Line | None:
    return _best(places)


def line_in(dump: str) -> Line | None:
    """The same, of another process, from a stack that `faulthandler` wrote."""
    return _best((file, int(number)) for file, number in re.findall(r'File "(/.*?)", line (\d+)', dump))


def raisers(error: BaseException) -> list[Line]:
    """The last line outside Paddle that led to an error and, if that is a library's, the user's own before it."""
    while error.__cause__:
        error = error.__cause__
    passed = [(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)][::-1]
    last = _best([place for place in passed if owner(place[0]) <= LIBRARY][:1])
    return [each for each in dict.fromkeys([last, _best(passed)]) if each]


def _best(places: Iterable[tuple[str, int]]) -> Line | None:
    found = []
    for file, number in places:
        if (name := _name(file)) and name != CALLING_MACHINERY:
            found.append(Line(owner(file), name, number))
            if found[-1].owner == USER:
                break
    return min(found, key=lambda each: (each.owner, each.file.startswith(COMMUNICATION)), default=None)


def definition(kind: type, names: tuple[str, ...] = ("forward", "__init__")) -> Line | None:
    """Of such a method. Python keeps no line for a class, and a script's classes belong to no module on disk."""
    methods = (vars(base).get(name) for base in kind.__mro__ for name in names)
    codes = (getattr(inspect.unwrap(method), "__code__", None) for method in methods if method)
    named = ((code, _name(code.co_filename)) for code in codes if code)
    return next((Line(owner(code.co_filename), name, code.co_firstlineno) for code, name in named if name), None)


def text(of: Line) -> str:
    return linecache.getline(_paths[of.file], of.number)


def sources(lines: Iterable[Line | None]) -> dict[str, str]:
    texts = {name: "".join(linecache.getlines(_paths[name])) for name in {each.file for each in lines if each}}
    return {name: text for name, text in texts.items() if len(text) <= LONGEST_SOURCE}


@functools.cache
def _name(file: str) -> str:
    if owner(file) > PADDLE or file.startswith("<"):
        return ""
    if owner(file) == USER:
        name = relative(file)
    elif installed := INSTALLED.match(file):
        name = installed[1]
    else:
        name = file[file.rindex("/paddle/") + 1 :]
    _paths[name] = file
    return name


def relative(file: str) -> str:
    """A file of the user's, by its path in the repository if it has one."""
    given = Path(file).absolute()
    for folder, start in _folders:
        for path in given.resolve(), given.parent.resolve() / given.name:  # in a sandbox, a file may be a link
            with contextlib.suppress(ValueError):
                return str(folder.relative_to(start) / path.relative_to(folder))
    return str(given.resolve())
