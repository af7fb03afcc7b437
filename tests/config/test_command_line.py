import shlex
import subprocess
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from suite.config.command_line import Invocation, LauncherLine, as_overrides
from suite.errors import UsageError
from suite.gate.command import portable
from tests.records import composed

WORDS = st.lists(st.text("a1 '\"\\${}=,:[]~#?*-训\n", max_size=8), min_size=1, max_size=4)


@settings(max_examples=15)
@given(WORDS)
def test_the_words_after_two_dashes_reach_the_shell_as_they_were(words):
    line = composed(*as_overrides(["--", "printf", r"%s\0", *words])).model.options["command"]
    assert subprocess.check_output(["bash", "-c", line], text=True).split("\0")[:-1] == words


def test_an_assignment_stays_one_and_a_quoted_line_stays_whole():
    assert as_overrides(["steps=2", "--", "A=b c", "x", "--", "-c"])[1:] == ["steps=2", "model.command=A='b c' x -- -c"]
    assert as_overrides(["--", "cd a && ./b.sh"])[-1] == "model.command=cd a && ./b.sh"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("python -u -X faulthandler -Wignore t.py -m x", Invocation("t.py", None, ("-m", "x"))),
        ("python3 -um a.b -c x", Invocation(None, "a.b", ("-c", "x"))),
        ("python -ma.b", Invocation(None, "a.b")),
        ("python -c pass t.py", Invocation(None, None, ("t.py",))),
        ("python - t.py", Invocation()),
    ],
)
def test_pythons_options_are_told_from_the_scripts(line, expected):
    assert Invocation.of(line.split()) == expected


@pytest.mark.parametrize(
    ("flags", "variables", "ranks"),
    [
        ("", {}, None),
        ("--gpus 0,1,2 --log_dir=x", {}, 3),
        ("--devices=4,5 --nnodes 2:4 --rank -1", {"CUDA_VISIBLE_DEVICES": "3,4,5"}, 4),
        ("--nproc 4 --gpus 0", {}, 4),
        ("--ips a,b,c --selected_gpus '0, 1'", {}, 6),
        ("", {"CUDA_VISIBLE_DEVICES": "0,1,2"}, 3),
        ("--nproc_per_node 2", {"PADDLE_NPROC_PER_NODE": "5"}, 5),
        ("--gpus --master 127.0.0.1:1 --nnodes 1", {}, None),
        ("--gpus", {}, None),
    ],
)
def test_the_launchers_flags_give_the_ranks(flags, variables, ranks):
    read = LauncherLine.of(shlex.split(f"{flags} t.py --gpus 7"), variables)
    assert (read.ranks, read.script) == (ranks, Invocation("t.py", None, ("--gpus", "7")))


@pytest.mark.parametrize("line", ["--gpus 0", "--server_num 1 t.py", "--nnodes many t.py", "run.sh"])
def test_a_launch_that_cannot_be_verified_is_refused(line):
    with pytest.raises(UsageError):
        LauncherLine.of(line.split(), {})


def test_arguments_match_across_machines_but_not_across_settings():
    def seen(home, name, port, lr="0.1", data="train.txt"):
        now = time.strftime("%Y%m%d") + f"_{port}"
        words = f"-c {home}/x.yml --data=/mnt/{name}/{data} --tmp /t/suite-{name}/tmp/{name} --master_port {port}"
        return portable(f"{words} --to 127.0.0.1:{port} --out runs/{now} --lr {lr} --report 5", Path(home))

    assert seen("/a/repo", "ann", 1234) == seen("/b c/clone", "bob", 5678)
    assert len({seen("/a", "ann", 12), seen("/a", "ann", 12, lr="0.2"), seen("/a", "ann", 12, data="b.txt")}) == 3
    assert seen("/a", "ann", 12).endswith("--lr 0.1 --report 5")
