"""Runs the installed `suite` command as a user would, in a folder with a store of its own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests import warm

REPOSITORY = Path(__file__).parents[1]
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
SUITE = str(Path(sys.executable).with_name("suite"))
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
PATIENCE = 3600
AUTHOR = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]


@dataclass
class Done:
    status: int
    stdout: str
    stderr: str
    out: Path

    def __repr__(self):
        return f"exit {self.status}\n{self.stdout}\n{self.stderr}"

    @property
    def verdict(self):
        return json.loads((self.out / "verdict.json").read_text())

    @property
    def cases(self):
        return self.verdict["cases"]

    @property
    def case(self):
        (only,) = self.cases
        return only


def finding(case, check):
    """The first, and so the most important, finding of a check."""
    return next(each for each in case["findings"] if each["check"] == check)


def explained(case):
    """For an assertion's message."""
    return case["reason"], [each for each in case["findings"] if each["status"] in ("fail", "inconclusive")][:2]


class Project:
    def __init__(self, path, empty_store=None):
        """Copying `empty_store` spares each test the seconds that MLflow takes to create one."""
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        self.temporary = Path(tempfile.mkdtemp(prefix="tmp-", dir=self.path.parent))
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "GIT_"))}
        self.environment = inherited | {"TMPDIR": str(self.temporary), "MLFLOW_DISABLE_TELEMETRY": "true"}
        if empty_store:
            (self.path / "mlruns").mkdir(exist_ok=True)
            shutil.copy(empty_store, self.path / "mlruns" / "mlflow.db")
        self.prefix = []
        """A command that starts `suite`, such as one that enters a namespace."""
        self.miniature = False
        """Scripts get theirs only where a test asks for it, here or by `verify.epochs`: it doubles their time."""
        self.cold = not empty_store
        """Whether `suite` starts a new interpreter each time, as it must where it is timed."""
        self._outs = 0

    def _command(self, arguments, environment):
        """`run` and `gate` get an `out` folder of their own, unless they name one."""
        self._outs += 1
        named = [each.removeprefix("out=") for each in map(str, arguments) if each.startswith("out=")]
        out = self.path / (named[0] if named else f"outputs/{self._outs}")
        extra = [f"out={out}"] if arguments[:1] in (("run",), ("gate",)) and not named else []
        extra += ["verify.epochs=0"] * self._is_spared_the_miniature(arguments)
        variables = self.environment | {name: str(value) for name, value in environment.items()}
        own = arguments.index("--") if "--" in arguments else len(arguments)
        command = [*self.prefix, SUITE, *map(str, arguments[:own]), *extra, *map(str, arguments[own:])]
        return command, variables, out

    def start(self, *arguments, **environment):
        command, variables, out = self._command(arguments, environment)
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, cwd=self.path, env=variables, **pipes)
        process.out = out
        return process

    def _is_spared_the_miniature(self, arguments):
        if self.miniature or arguments[:1] not in (("run",), ("gate",)):
            return False
        rows = self.path / "suite_conf/matrix/rows.yaml"
        said = " ".join([*map(str, arguments), rows.read_text() if "matrix=rows" in arguments else ""])
        return ("model=script" in said or "--" in arguments) and "verify.epochs" not in said

    @staticmethod
    def finish(process, timeout=PATIENCE):
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        finally:
            process.kill()
        return Done(process.returncode, stdout, stderr, process.out)

    def suite(self, *arguments, **environment):
        if self.prefix or self.cold or not warm.can_serve(arguments, self.environment | environment):
            return self.finish(self.start(*arguments, **environment))
        command, variables, out = self._command(arguments, environment)
        return Done(*warm.run(command, self.path, variables, PATIENCE), out)

    def matrix(self, rows, *overrides, **environment):
        """Run the rows as one sweep, and return each row's case, by its name if it has one. Rows must not sweep."""
        lines = list(rows.values() if isinstance(rows, dict) else rows)
        self.write("suite_conf/matrix/rows.yaml", json.dumps({"cases": lines}, ensure_ascii=False))
        done = self.suite("run", "matrix=rows", *overrides, **environment)
        assert done.status in (0, 1, 3), done
        return dict(zip(rows, done.cases, strict=True))

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def patch_paddle(self, source):
        """Run `source` in every process that imports Paddle, from now on, as another build of it would."""
        self.write("site/patch.py", f"import os, paddle\n{source}")
        self.write("site/sitecustomize.py", "import sys\nif 'boot.py' in ' '.join(sys.orig_argv[:3]): import patch")
        self.environment["PYTHONPATH"] = str(self.path / "site")

    def edit(self, name, old, new):
        text = (self.path / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def git(self, *arguments):
        command = ["git", *AUTHOR, *arguments]
        return subprocess.check_output(command, cwd=self.path, env=self.environment, text=True).strip()

    def commit(self, message):
        """Commit everything, in a new repository if need be, and return the commit."""
        if not (self.path / ".git").exists():
            self.git("init", "--quiet", "--initial-branch=main")
            (self.path / ".git/info/exclude").write_text("/mlruns/\n/outputs/\n__pycache__/\n")
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", message)
        return self.git("rev-parse", "HEAD")

    def client(self):
        from mlflow import MlflowClient

        uri = f"sqlite:///{self.path}/mlruns/mlflow.db".replace("%", "%25").replace("?", "%3F")
        return MlflowClient(uri, registry_uri=uri)

    def processes(self):
        """Those that this project's commands started, known by the temporary folder that they inherit."""
        found = psutil.process_iter(["environ", "status"])
        mine = [
            each for each in found if (each.info["environ"] or {}).get("TMPDIR", "").startswith(str(self.temporary))
        ]
        return [each for each in mine if each.info["status"] != psutil.STATUS_ZOMBIE]

    def assert_nothing_left(self, patience=15):
        wait_for(lambda: not self.processes() and not list(self.temporary.iterdir()), patience, required=False)
        assert [each.cmdline() for each in self.processes()] == []
        assert list(self.temporary.iterdir()) == []


def wait_for(condition, patience=120, required=True):
    deadline = time.monotonic() + patience
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert value or not required, "gave up waiting"
    return value
