"""`suite init`: a model, a matrix and a CI workflow to start from."""

from __future__ import annotations

import os
from pathlib import Path

from suite.cli.main import Parser
from suite.errors import UsageError
from suite.vcs import git

STARTER = Path(__file__).with_name("starter")
WORKFLOW = ".github/workflows/paddle-gate.yml"
FILES = {
    "my_model.py": "my_model.py",
    "suite_conf/model/my_model.yaml": "suite_conf/model/my_model.yaml",
    "suite_conf/matrix/gate.yaml": "suite_conf/matrix/gate.yaml",
    "suite_conf/project.yaml": "suite_conf/project.yaml",
    WORKFLOW: "workflow.yml",
}
NEXT = f"""
Next:
  suite run model=my_model                          check one case
  suite gate matrix=gate baseline.missing=record    record the baselines
  suite gate matrix=gate                            gate a change against them
Then set SUITE_SOURCE in {WORKFLOW}."""


def main(arguments: list[str]) -> int:
    Parser("init").parse_args(arguments)
    top = git.root(Path.cwd()) or Path.cwd()  # where GitHub looks for workflows
    for name, source in FILES.items():
        path = top / name
        shown = os.path.relpath(path)
        print(f"wrote {shown}" if _create(path, (STARTER / source).read_bytes()) else f"kept  {shown}, which exists")
    print(NEXT)
    return 0


def _create(path: Path, content: bytes) -> bool:
    if os.path.lexists(path):
        return False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(content)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error}.") from None
    return True
