"""Reading the command lines of a shell, of Python and of Paddle's launcher."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from suite.errors import UsageError

LAUNCHER_MODULES = "paddle.distributed.launch", "paddle.distributed.launch.main", "paddle.distributed.fleet.launch"
DEVICE_FLAGS = "devices", "gpus", "npus", "xpus", "selected_gpus"
SERVER_FLAGS = "servers", "server_num"
VISIBLE = "CUDA_VISIBLE_DEVICES", "XPU_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"
_SIZES = "nproc_per_node", "nnodes", "ips"


def as_overrides(words: Sequence[str]) -> list[str]:
    """`OVERRIDES -- COMMAND` is short for `model=script OVERRIDES model.command=COMMAND`."""
    if "--" not in words:
        return list(words)
    own, command = words[: words.index("--")], words[words.index("--") + 1 :]
    if not command:
        raise UsageError("Give a command after --, as in: suite run -- python train.py")
    whole = len(command) == 1 and not Path(command[0]).is_file()  # it was quoted, for its && or its pipe
    line = command[0] if whole else " ".join(map(_quoted, command))
    return ["model=script", *own, f"model.command={line}"]


def _quoted(word: str) -> str:
    """To a shell, `'A=b c'` is no longer an assignment."""
    name = re.match(r"\w+=|", word, re.ASCII)
    assert name
    return name[0] + shlex.quote(word[name.end() :])


@dataclass(frozen=True)
class Invocation:
    """What an interpreter was asked to run. Under `-c` it has neither a file nor a module."""

    file: str | None = None
    module: str | None = None
    arguments: tuple[str, ...] = ()

    @classmethod
    def of(cls, argv: Sequence[str]) -> Invocation:
        words = list(argv[1:])
        while words and words[0].startswith("-") and words[0] != "-":
            if valued := re.fullmatch(r"-[a-zA-Z]*?([cmWX])(.*)", words.pop(0), re.DOTALL):
                value = valued[2] or "".join(words[:1])
                words = words if valued[2] else words[1:]
                if valued[1] in "cm":
                    return cls(None, value if valued[1] == "m" else None, tuple(words))
        return cls(words[0], None, tuple(words[1:])) if words and words[0] != "-" else cls()

    @property
    def launches(self) -> bool:
        return self.module in LAUNCHER_MODULES or Path(self.file or "").name == "fleetrun"


@dataclass(frozen=True)
class LauncherLine:
    script: Invocation
    devices: tuple[str, ...]
    """Those that it names, or is shown."""
    ranks: int | None

    @classmethod
    def of(cls, arguments: Sequence[str], environment: Mapping[str, str]) -> LauncherLine:
        """Each flag takes one value, and may be abbreviated. As in Paddle, a variable beats its flag."""
        words, flags = list(arguments), dict[str, str]()
        while words and words[0].startswith("-"):
            typed, equals, value = words.pop(0).lstrip("-").partition("=")
            # A wrapper that finds no GPU to count leaves --gpus without a value.
            if typed and not equals and words and not re.match(r"--|.*\.py$", words[0]):
                value = words.pop(0)
            names = [name for name in (*DEVICE_FLAGS, *SERVER_FLAGS, *_SIZES) if typed and name.startswith(typed)]
            flags |= {"devices" if name in DEVICE_FLAGS else name: value for name in names[:1]}
        for name in "devices", *_SIZES:
            flags[name] = environment.get(f"PADDLE_{name.upper()}") or flags.get(name, "")
        if any(map(flags.get, SERVER_FLAGS)):
            raise UsageError("it starts parameter servers, and only collective training can be verified")
        if not words or not words[0].endswith(".py"):
            given = words[0] if words else "nothing"
            raise UsageError(f"it gives Paddle's launcher {given} to run, where a .py file is needed")
        listed = flags["devices"] or next(filter(None, map(environment.get, VISIBLE)), "")
        devices = tuple(each for each in listed.replace(" ", "").split(",") if each not in ("", "-1", "all"))
        try:
            nodes = int(flags["nnodes"].partition(":")[0] or len(flags["ips"].split(",")))
            ranks = nodes * int(flags["nproc_per_node"] or len(devices))
        except ValueError:
            raise UsageError("the launcher's --nnodes or --nproc_per_node is not a number") from None
        return cls(Invocation(words[0], None, tuple(words[1:])), devices, ranks or None)
