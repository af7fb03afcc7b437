"""From a file to the program that its class describes."""

from __future__ import annotations

import functools
import sys
import types
from pathlib import Path

import paddle

from suite.errors import UsageError
from suite.programs import user_file
from suite.programs.paddle_tests import datasets, harness, outside, runner_file
from suite.programs.paddle_tests.eager_file import EagerFile
from suite.programs.paddle_tests.static_file import SelfDistributed, StaticFile
from suite.programs.program import Program
from suite.programs.script import Script
from suite.schema.case import Case
from suite.workloads import seeding


class Runner:
    def __init__(self, file: str, loop: str | None = None) -> None:
        self._file, self._loop = file, loop

    def program(self, case: Case) -> Program:
        path = user_file.locate(case, self._file)
        _supply_harness(path)
        made_up = datasets.install(case)
        if not outside.is_rank():
            outside.settle()
        if self._loop is not None:
            return self._as_script(case, path, str(self._loop))
        entry = self._entry(case, path)
        if issubclass(entry, harness.TestDistRunnerBase):
            paddle.enable_static()
            return SelfDistributed(StaticFile(case, entry(), made_up))
        if issubclass(entry, harness.TestParallelDyGraphRunnerBase):
            paddle.disable_static()
            return EagerFile(case, entry(), made_up).strategy()
        raise UsageError(f"{entry.__name__} is neither a TestParallelDyGraphRunnerBase nor a TestDistRunnerBase.")

    def _entry(self, case: Case, path: Path) -> type:
        seeding.seed_all(case.seed)
        user_file.run_as_main(path)
        if not harness.entries:
            raise UsageError(f"{self._file} never calls runtime_main. For a training script, use model=script.")
        return harness.entries[-1]

    def _as_script(self, case: Case, path: Path, loop: str) -> Program:
        if not outside.is_rank():
            runner_file.check_loop(self._entry(case, path), loop)
        harness.start = functools.partial(runner_file.run_loop, case, loop)
        return Script(self._file).program(case)


def _supply_harness(path: Path) -> None:
    """Ours is found even in a checkout of Paddle. The rest of `legacy_test` comes from there, by either name."""
    folders = [str(each / "legacy_test") for each in path.parents if (each / "legacy_test").is_dir()][:1]
    package = types.ModuleType("legacy_test")
    vars(package).update(__path__=[*folders, str(path.parent)], test_dist_base=harness)
    sys.modules.update({"legacy_test": package, "legacy_test.test_dist_base": harness, "test_dist_base": harness})
    sys.path += folders
