"""Running a command of the user's in a sandbox of its own."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from suite.runtime.sandbox import children, entering
from suite.runtime.sandbox.keeper import Sandboxes
from suite.vcs import git


def run(
    command: Sequence[str], workdir: Path, environment: Mapping[str, str], timeout: float, scratch: Path
) -> subprocess.CompletedProcess[str]:
    """Like `subprocess.run`, with all output in `stdout`, but only what is written in `scratch` outlasts the command.

    `scratch` is its TMPDIR. In the output, and in the files there, paths into the sandbox are turned into real ones.
    """
    workdir = workdir.resolve()
    with tempfile.TemporaryDirectory(prefix="suite-") as store, contextlib.ExitStack() as stack:
        sandbox = Sandboxes(git.root(workdir) or workdir, Path(store).resolve()).for_command()
        output = stack.enter_context((sandbox.folder / "output").open("a+b"))  # /dev/stdout must be writable
        given = pickle.dumps((sandbox, list(command), workdir, {**environment, "TMPDIR": str(scratch)}))
        pipes = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
        with subprocess.Popen([sys.executable, "-m", __name__], cwd=store, start_new_session=True, **pipes) as process:  # type: ignore[call-overload]
            try:
                process.communicate(given, timeout)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        inside = bytes(sandbox.tree)
        for file in scratch.iterdir():
            if file.is_file() and not file.is_symlink() and inside in (content := file.read_bytes()):
                file.write_bytes(content.replace(inside, b""))
        output.seek(0)
        said = output.read().replace(inside, b"").decode(errors="replace")
    return subprocess.CompletedProcess(command, process.returncode, said, "")


def _become() -> None:
    sandbox, command, workdir, environment = pickle.load(sys.stdin.buffer)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    os.chdir((entering.enter(sandbox) or sandbox.home) / workdir.relative_to(sandbox.home))
    os.environ["PWD"] = str(Path.cwd())
    children.become(command)


if __name__ == "__main__":
    _become()
