"""`suite virtual`: a plain program on the virtual device."""

import json
import signal

import pytest

from tests.support import wait_for

SHOW = """
import json, os, sys
import neighbour
print(json.dumps([sys.argv, __name__, sys.path[0], "paddle" in sys.modules, os.environ.get("HIDDEN")]))
sys.exit(7)
"""
UNITTEST = """
import os, unittest
import paddle
import paddle.distributed as dist

class Sum(unittest.TestCase):
    def test_right(self):
        paddle.set_device("gpu")
        dist.init_parallel_env()
        ones = paddle.ones([2], "bfloat16")
        dist.all_reduce(ones)
        self.assertEqual((ones.sum().item(), str(ones.place)), (4, f"Place(virtual:{dist.get_rank()})"))

    def test_wrong_on_one_rank(self):
        self.assertEqual(dist.get_rank(), 0)

if __name__ == "__main__":
    unittest.main()
"""
LAUNCHING = """
import subprocess, sys
sys.exit(subprocess.call([sys.executable, "-m", "paddle.distributed.launch", "--devices", "0,1", *sys.argv[1:]]))
"""
SPAWNING = """
import paddle.distributed as dist
import test_sum

def work():
    test_sum.Sum().test_right()

if __name__ == "__main__":
    dist.spawn(work, nprocs=2)
"""
HOLDING = """
import os, signal, sys, time
import paddle

def take(card, mebibytes):
    try:
        paddle.set_device(f"virtual:{card}")
        return paddle.empty([mebibytes << 18])
    except Exception as error:
        print("busy" if "busy or unavailable" in str(error) else type(error).__name__)

taken, told = os.pipe()
if not (holder := os.fork()):
    held = take(0, 6)
    os.write(told, b".")
    time.sleep(100)
os.read(taken, 1)
print([take(*asked) is not None for asked in [(0, 3), (0, 6), (1, 6)]])
os.kill(holder, signal.SIGKILL)
os.wait()
print(take(0, 9) is not None)
"""


def test_the_script_runs_as_python_would_run_it(project):
    project.write("a folder/show.py", SHOW)
    project.write("a folder/neighbour.py", "")
    project.write("site/sitecustomize.py", "import os; os.environ['HIDDEN'] = 'ran'")
    arguments = ["a folder/show.py", "--ranks", "--", "--help", "out=a b"]
    done = project.suite("virtual", *arguments, PYTHONPATH=project.path / "site")
    assert done.status == 7, done
    assert json.loads(done.stdout) == [arguments, "__main__", str(project.path / "a folder"), False, "ran"]


def test_it_gets_the_commands_signals(project):
    project.write("wait.py", "import pathlib, time; pathlib.Path('begun').touch(); time.sleep(100)")
    process = project.start("virtual", "wait.py")
    wait_for((project.path / "begun").exists)
    process.terminate()
    assert project.finish(process).status == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ([], {}, "give a file"),
        (["absent.py"], {}, "absent.py is not a file"),
        (["--ranks", "17", "-m", "this"], {}, "from 1 to 16"),
        (["--python", "absent", "-m", "this"], {}, "cannot be run"),
        (["-m", "this"], {"VIRTUAL_MEMORY_MIB": "2GB"}, "VIRTUAL_MEMORY_MIB=2GB is not a number"),
    ],
)
def test_bad_input(project, arguments, variables, message):
    done = project.suite("virtual", *arguments, **variables)
    assert (done.status, message in done.stderr) == (2, True), done


@pytest.mark.parametrize(
    ("mode", "said"),
    [
        ("DEFAULT", ["MemoryError", "[True, False, True]", "True"]),
        pytest.param("EXCLUSIVE_PROCESS", ["busy", "busy", "[False, False, True]", "True"], marks=pytest.mark.long),
    ],
)
def test_processes_share_a_card_until_one_dies(project, mode, said):
    project.write("hold.py", HOLDING)
    done = project.suite("virtual", "hold.py", VIRTUAL_MEMORY_MIB=10, VIRTUAL_COMPUTE_MODE=mode)
    assert done.stdout.splitlines() == said, done


@pytest.mark.long
@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("--ranks 2 test_sum.py Sum.test_right", 0),
        ("--ranks=2 -m unittest test_sum", 1),
        ("launching.py test_sum.py -k right", 0),
        ("spawning.py", 0),
    ],
)
def test_ranks_however_they_are_started(project, arguments, status):
    for name, text in {"test_sum": UNITTEST, "launching": LAUNCHING, "spawning": SPAWNING}.items():
        project.write(f"{name}.py", text)
    done = project.suite("virtual", *arguments.split(), PADDLE_NPROC_PER_NODE=5, PADDLE_DEVICES=7)
    assert done.status == status, done
    assert not status or "1 != 0" in done.stdout + done.stderr
