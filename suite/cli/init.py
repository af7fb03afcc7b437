"""`suite init`: a matrix and a CI workflow, for the user's command or for a model to start from."""

from __future__ import annotations

import math
import os
import shlex
from pathlib import Path

import yaml

from suite.cli.main import Parser
from suite.config.overrides import uninterpolated
from suite.errors import UsageError
from suite.redaction import concealed
from suite.vcs import git

STARTER = Path(__file__).with_name("starter")
WORKFLOW = ".github/workflows/paddle-gate.yml"
MATRIX = "suite_conf/matrix/gate.yaml"
MODEL = "my_model.py", "suite_conf/model/my_model.yaml"
NEXT = f"""
Next:
  suite gate matrix=gate baseline.missing=record    record the baselines
  suite gate matrix=gate                            gate a change against them
Then set SUITE_SOURCE in {WORKFLOW}."""
END = "...\n"
"""Of a YAML document."""
RESTORING = "      - name: Restore the store\n"
INSTALLING = """      - name: Install what the command needs
        # Add whatever else it needs here: its toolkit, its interpreter, and a little data.
        run: if [ -f requirements.txt ]; then python -m pip install --requirement requirements.txt; fi

"""


def main(arguments: list[str]) -> int:
    parser = Parser("init", usage="suite init [[OVERRIDE ...] -- COMMAND]")
    parser.add_argument("row", nargs="*", metavar="OVERRIDE", help="for the command's row of the matrix")
    row = parser.parse_args(arguments).row
    if row and (not row[-1].startswith("model.command=") or any("=" not in each for each in row)):
        parser.error("give the command after --, and only overrides before it")
    if concealed(row) != row:
        raise UsageError("The command holds a secret, and the matrix is meant for git. Pass it in a variable instead.")
    top = git.root(Path.cwd()) or Path.cwd()  # where GitHub looks for workflows
    names = *(() if row else MODEL), MATRIX, "suite_conf/project.yaml"
    files = {name: (STARTER / name).read_text() for name in names}
    files[WORKFLOW] = (STARTER / "workflow.yml").read_text()
    if row:
        files[MATRIX] = f"{files[MATRIX].partition('  - ')[0]}{_row(row, top)}"
        files[WORKFLOW] = files[WORKFLOW].replace(RESTORING, INSTALLING + RESTORING)
    for name, text in files.items():
        shown, made = os.path.relpath(top / name), _create(top / name, text.encode())
        print(f"wrote {shown}" if made else f"kept  {shown}, which exists")
        if row and name == MATRIX and not made:
            print(f"      Add this to its cases:\n{_row(row, top)}", end="")
    print(NEXT)
    return 0


def _row(overrides: list[str], top: Path) -> str:
    """As YAML. The gate runs at the top of the repository, in any clone of it."""
    own, line = overrides[:-1], overrides[-1].removeprefix("model.command=")
    line = line.replace(f"{Path.cwd()}/", "./")
    if Path.cwd() != top:
        line = f"cd {shlex.quote(os.path.relpath(Path.cwd(), top))} && {line}"
    row = f"{shlex.join(own)} model.command={shlex.quote(line)}"
    return f"  - {yaml.safe_dump(uninterpolated(row), allow_unicode=True, width=math.inf).removesuffix(END)}"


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
