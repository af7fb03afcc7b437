"""Every `suite` command that the manual shows, run in a repository like its reader's."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from sklearn.datasets import load_sample_images

from tests.support import FASHION_MNIST, PAGES, REPOSITORY, SUITE
from tests.toolkits.support import interpreter

pytestmark = pytest.mark.slow

SHORTENED = """
suite() {
  local own=()
  while [ $# -gt 0 ] && [ "$1" != -- ]; do own+=("$1") && shift; done
  case "${own[*]}" in
    *ssh* | *slurm*) own+=(--cfg job) ;;
    gate*) own+=(matrix=gate steps=2 timing.enabled=false) ;;
    run* | bisect*) own+=(steps=2 timing.enabled=false) ;;
  esac
  command suite "${own[@]}" "$@"
}
"""
"""A command that needs a cluster is only composed, and the others are kept short."""


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [block.splitlines() for block in found if re.search(r"^(\$ )?suite ", block, re.MULTILINE)]


def marks(page):
    return [] if page.name == "README.md" else [pytest.mark.long]


def promised_status(line):
    said = re.search(r"# exits (\d)", line)
    return int(said[1]) if said else 0


def shell(project, folder, script):
    variables = {"PATH": f"{Path(SUITE).parent}:{os.environ['PATH']}", "HOME": str(project.path)}
    variables |= {"CUDA_VISIBLE_DEVICES": "", "GIT_EDITOR": "echo Accept >"}
    options = {"cwd": folder, "env": project.environment | variables, "capture_output": True, "text": True}
    return subprocess.run(["bash", "-c", script], timeout=900, check=False, **options)


# The one that is continued on a second line needs four Paddle releases. tests/tools/bisect runs it with two.
SESSIONS = [
    pytest.param(line, output, marks=marks(page), id=line)
    for page in PAGES
    for block in blocks(page, "console")
    for line, *output in map(str.splitlines, re.split(r"^\$ ", "\n".join(block), flags=re.MULTILINE)[1:])
    if not line.endswith("\\")
]
STABLE = ("PASS", "FAIL", "ERROR", "  First layer", "  defined at")
"""How the lines begin that hold no measured number, and so are the same on every machine."""


@pytest.mark.parametrize(("line", "output"), SESSIONS)
def test_a_session_ends_as_shown(project, line, output):
    if "examples/" in line:
        shutil.copytree(REPOSITORY / "examples", project.path / "examples")
    done = shell(project, project.path, line)
    assert done.returncode == promised_status(line), done
    assert [shown for shown in output if shown.startswith(STABLE) and shown not in done.stdout] == [], done.stdout


@pytest.fixture
def reader(project):
    """A repository with all the files, refs and earlier results that the recipes name."""
    shutil.copytree(REPOSITORY / "examples", project.path / "examples")
    shutil.copytree(REPOSITORY / "examples/script", project.path, dirs_exist_ok=True)
    shutil.copy(REPOSITORY / "README.md", project.path / "book.txt")
    (project.path / "fashion-mnist").symlink_to(FASHION_MNIST)
    for path in "Pictures", "OUT/sweeps":
        (project.path / path).mkdir(parents=True)
    shutil.copy(load_sample_images().filenames[0], project.path / "Pictures")
    project.write(".gitconfig", "[user]\nname = Test\nemail = test@example.invalid\n")
    project.suite("init")
    project.git("tag", "v1.2", project.commit("Begin"))
    project.git("update-ref", "refs/remotes/origin/main", project.commit("Go on"))
    return project


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=marks(page), id=page.name) for page in PAGES if blocks(page, "sh")]
)
def test_a_pages_recipes_work_in_order(reader, page):
    if "fashion-mnist" in page.read_text() and not FASHION_MNIST.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    run_id = ""
    for block in blocks(page, "sh"):
        folder = reader.path
        reader.commit("Change nothing")
        for line in block:
            if line.startswith("cd "):
                folder /= line.removeprefix("cd ")
                continue
            if promised_status(line) == 1:
                reader.edit("my_model.py", "nn.Tanh()", "nn.ReLU()")
                reader.commit("Change the activation")
            typed = line.replace("RUN_ID", run_id).replace("/opt/old/bin/python", sys.executable)
            if (toolkit := ".venv-paddlenlp/bin/python") in typed:
                typed = typed.replace(toolkit, interpreter("SUITE_TEST_PADDLENLP_PYTHON"))
            done = shell(reader, folder, SHORTENED + typed)
            assert done.returncode == promised_status(line), (line, done.stdout, done.stderr)
            run_id = "".join(re.findall(r"^MLflow run: (\w+)", done.stdout, re.MULTILINE)) or run_id
