"""Run by every interpreter under a sandbox or `suite virtual`, and as a program by the wrappers of `children.TOOLS`."""

import importlib
import os
import sys


def _start() -> None:
    import contextlib
    import runpy
    from pathlib import Path

    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if entry != str(here)]
    asked = {"SUITE_SANDBOX", "SUITE_ON_VIRTUAL"} & os.environ.keys() if sys.version_info >= (3, 10) else set()
    sys.dont_write_bytecode |= "SUITE_SANDBOX" in asked
    if asked:
        runpy.run_path(str(here.parents[1] / "worker" / "boot.py"))["mount"]("suite", here.parents[2])
    if "SUITE_ON_VIRTUAL" in asked:
        importlib.import_module("suite.runtime.worker.on_virtual").follow()
    if "SUITE_SANDBOX" in asked:
        if __name__ == "__main__":
            importlib.import_module("suite.runtime.sandbox.children").run_tool(*sys.argv[1:])
        importlib.import_module("suite.runtime.sandbox.entering").follow_parent()
    elif __name__ == "__main__":
        os.execv(sys.argv[1], sys.argv[1:])
    ours = sys.modules.pop(__name__)
    with contextlib.suppress(ModuleNotFoundError):  # the one that this one hides
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


_start()
