"""Runs `suite` in a fork of a process that has imported its libraries, which is a third of a short command's time."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

LIBRARIES = [
    *("mlflow", "mlflow.store.tracking.sqlalchemy_store", "mlflow.store.model_registry.sqlalchemy_store"),
    *("hydra", "matplotlib.figure", "matplotlib.backends.backend_svg", "jinja2", "scipy.special", "tests.warm"),
]
READ_AT_START = "PYTHON", "LD_", "LC_", "LANG", "HOME", "XDG_", "MPL", "OMP_"
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(LIBRARIES)


def can_serve(arguments, variables):
    """Not with joblib, for whose idle workers a fork would wait five minutes as it ends."""
    differing = dict(variables.items() ^ os.environ.items())
    return "joblib" not in str(arguments) and not any(name.startswith(READ_AT_START) for name in differing)


def run(command, folder, variables, timeout):
    """The exit status, stdout and stderr."""
    with tempfile.TemporaryDirectory() as streams:
        outputs = Path(streams, "stdout"), Path(streams, "stderr")
        process = _forks.Process(target=_main, args=(command, folder, variables, outputs))
        process.start()
        try:
            process.join(timeout)
            assert process.exitcode is not None, f"{command} took over {timeout} s"
        finally:
            process.kill()
        return process.exitcode, *(each.read_text() for each in outputs)


def _main(command, folder, variables, outputs):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv, tempfile.tempdir = command, None
    from suite.cli.main import main

    main()
