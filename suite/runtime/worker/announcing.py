"""The `sitecustomize` of each interpreter that a command starts. It says that it has started, and later that it trains.

It runs under any Python, so it imports nothing of the suite's.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import json
import os
import runpy
import sys
import time
from pathlib import Path
from typing import Any

SIGNS = (
    *("distributed.init_parallel_env", "distributed.spawn", "distributed.fleet.init", "Tensor.backward"),
    *("autograd.backward", "optimizer.Optimizer.minimize", "optimizer.Optimizer._apply_optimize"),
    *("distributed.ProcessMesh.__init__", "distributed.fleet.auto.Engine.__init__"),
)
"""Paddle's functions that only training calls. Building a model or an optimizer may be mere preparation."""
LAUNCHING = "distributed.launch.context.Context.__init__"


def announce(argv: list[str], trains: bool = False) -> None:
    """Returns when the message has been read, which one that ends the search never is."""
    path = Path(__file__).with_name(f"{os.getpid()}.json")
    message = {"argv": argv, "directory": str(Path.cwd()), "environment": dict(os.environ), "trains": trains}
    path.with_suffix("").write_text(json.dumps(message | {"python": sys.executable}))
    path.with_suffix("").rename(path)
    while path.exists():
        time.sleep(0.005)


def own_argv() -> list[str]:
    return os.fsdecode(Path("/proc/self/cmdline").read_bytes()).split("\0")[:-1]


class PaddleFinder:
    """Replaces the signs of training, as soon as Paddle has been imported."""

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != "paddle" or not (spec := importlib.machinery.PathFinder.find_spec(name)) or not spec.loader:
            return None
        load = spec.loader.exec_module

        def load_and_replace(paddle: Any) -> None:
            load(paddle)
            for sign in SIGNS:
                _replace(sign, lambda *_, **__: announce(own_argv(), trains=True))
            _replace(LAUNCHING, lambda *_, **__: announce(["python", "-m", "paddle.distributed.launch", *sys.argv[1:]]))

        spec.loader.exec_module = load_and_replace  # type: ignore[method-assign, assignment]
        return spec


def _replace(path: str, function: Any) -> None:
    def inside(owner: Any, name: str) -> Any:
        return sys.modules.get(f"{owner.__name__}.{name}") or getattr(owner, name)  # a function hides `launch`

    *owners, name = path.split(".")
    with contextlib.suppress(AttributeError):  # not in this release
        setattr(functools.reduce(inside, owners, sys.modules["paddle"]), name, function)


def _start() -> None:
    announce(own_argv())
    sys.meta_path.insert(0, PaddleFinder())
    with contextlib.suppress(Exception):  # on a Python that is too old for it
        listening = importlib.util.spec_from_file_location("_", Path(__file__).resolve().with_name("listening.py"))
        assert listening and listening.loader
        listening.loader.exec_module(module := importlib.util.module_from_spec(listening))
        module.guard().enter_libraries()
        sys.modules["suite_listening"] = module  # the guard must outlive this function
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    if (hidden := importlib.machinery.PathFinder.find_spec(__name__)) and hidden.origin:
        runpy.run_path(hidden.origin, run_name=__name__)


if __name__ == "sitecustomize":
    _start()
