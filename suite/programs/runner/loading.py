"""From a file to the program that its class describes."""

from __future__ import annotations

import sys
import types
from pathlib import Path

import paddle

from suite.case import Case
from suite.errors import UsageError
from suite.problems import seeding
from suite.programs import user_file
from suite.programs.program import Program
from suite.programs.runner import datasets, harness
from suite.programs.runner.eager_file import EagerFile
from suite.programs.runner.static_file import OwnProgram, StaticFile


class Runner:
    def __init__(self, file: str) -> None:
        self._file = file

    def program(self, case: Case) -> Program:
        path = user_file.locate(case, self._file)
        _supply_harness(path)
        made_up = datasets.install(case)
        seeding.seed_all(case.seed)
        user_file.run_as_main(path)
        if not harness.entries:
            raise UsageError(f"{self._file} never calls runtime_main. For a training script, use model=script.")
        entry = harness.entries[-1]
        if issubclass(entry, harness.TestDistRunnerBase):
            paddle.enable_static()
            return OwnProgram(StaticFile(case, entry(), made_up))
        if issubclass(entry, harness.TestParallelDyGraphRunnerBase):
            paddle.disable_static()
            return EagerFile(case, entry(), made_up).strategy()
        raise UsageError(f"{entry.__name__} is neither a TestParallelDyGraphRunnerBase nor a TestDistRunnerBase.")


def _supply_harness(path: Path) -> None:
    """Ours is found even in a checkout of Paddle. The rest of `legacy_test` comes from there, by either name."""
    folders = [str(each / "legacy_test") for each in path.parents if (each / "legacy_test").is_dir()][:1]
    package = types.ModuleType("legacy_test")
    vars(package).update(__path__=[*folders, str(path.parent)], test_dist_base=harness)
    sys.modules.update({"legacy_test": package, "legacy_test.test_dist_base": harness, "test_dist_base": harness})
    sys.path += folders
