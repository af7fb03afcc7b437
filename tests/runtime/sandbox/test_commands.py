import os
import subprocess

import pytest

from suite.runtime.sandbox import commands


@pytest.fixture
def run(tmp_path):
    for name in "work", "scratch":
        (tmp_path / name).mkdir()
    return lambda *command, timeout=60: commands.run(
        command, tmp_path / "work", os.environ, timeout, tmp_path / "scratch"
    )


def test_a_command_leaves_only_its_answer(run, tmp_path):
    (tmp_path / "work/old").write_text("old")
    done = run("sh", "-c", 'cat old; rm old; mkdir logs; pwd > "$TMPDIR/answer"; exit 4')
    assert (done.returncode, done.stdout) == (4, "old")
    assert [path.name for path in (tmp_path / "work").iterdir()] == ["old"]
    assert (tmp_path / "scratch/answer").read_text() == f"{tmp_path}/work\n"


def test_a_command_that_is_missing_or_never_ends(run):
    assert run("no-such-command").returncode == 127
    with pytest.raises(subprocess.TimeoutExpired):
        run("sleep", "100", timeout=0.5)
