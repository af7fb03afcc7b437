"""Seeds from the system or the clock are pinned, and nothing else is."""

import json
import subprocess
import sys

import pytest

from tests.support import explained, finding

SCRIPT = """
import copy, datetime, multiprocessing, os, pickle, random, secrets, sys, time, uuid
import numpy as np, paddle

def entropy():
    return int.from_bytes(os.urandom(4), "big")

def reseed(number):
    np.random.seed(number)

def draw(_):
    return random.random(), np.random.default_rng().random()

class Noise(paddle.io.Dataset):
    def __len__(self): return 2
    def __getitem__(self, index): return np.random.RandomState().rand(1)

pinned, free = [], [time.time(), os.urandom(8).hex(), uuid.uuid4().hex, secrets.token_hex()]
random.seed(None); pinned += [random.random()]
np.random.seed(); pinned += [np.random.rand()]
pinned += [random.Random().random(), np.random.Generator(np.random.PCG64()).random()]
now = time.time()
random.seed(int(now)); pinned += [random.random()]
paddle.seed(entropy()); pinned += [paddle.rand([1]).item()]
random.seed(secrets.randbits(32)); pinned += [random.random()]
random.seed(os.getpid()); pinned += [random.random()]
reseed(datetime.datetime.now().microsecond); pinned += [np.random.rand()]
for workers in 0, 2, 2:
    pinned += [each.item() for each in paddle.io.DataLoader(Noise(), num_workers=workers)]
with multiprocessing.Pool(1) as pool:
    pinned += pool.apply(draw, [0])
    pool.close(); pool.join()
random.seed(5); kept = [random.random(), copy.deepcopy(np.random.RandomState(5)).rand()]
kept += [pickle.loads(pickle.dumps(np.random.Generator(np.random.PCG64(5)))).random()]
assert isinstance(np.random.mtrand._rand, np.random.RandomState)
"""
DRIVER = """
import json, os, sys
from pathlib import Path
from suite.patches import Patches
from suite.programs import user_file
from suite.programs.script.entropy import Entropy

for rank, file in (0, "a.py"), (0, "edited.py"), (1, "a.py"):
    if not os.fork():
        entropy = Entropy(3, rank)
        entropy.install(Patches("test"))
        user_file.run_as_main(Path(file).absolute())
        ran = sys.modules["__main__"]
        print(json.dumps([ran.pinned, ran.free, ran.kept, list(entropy.places())]), flush=True)
        os._exit(0)
    os.wait()
"""


def test_seeds_follow_from_the_rank_and_the_order_of_calls(tmp_path):
    (tmp_path / "a.py").write_text(SCRIPT)
    (tmp_path / "edited.py").write_text("# every line has moved\n" + SCRIPT)
    done = subprocess.run([sys.executable, "-c", DRIVER], cwd=tmp_path, capture_output=True, text=True, check=True)
    results = [line for line in done.stdout.splitlines() if line.startswith("[[")]
    assert len(results) == 3, done.stderr
    (pinned, free, kept, places), again, other = map(json.loads, results)
    assert pinned == again[0]
    assert len({*pinned, *other[0]}) == 2 * len(pinned)
    assert not set(free) & set(again[1])
    assert kept == other[2]
    lines = SCRIPT.splitlines()
    said = {lines[int(place.removeprefix("a.py:")) - 1] for place in places}
    assert {"now = time.time()", next(line for line in lines if "RandomState" in line)} <= said
    assert not any("kept" in line for line in said)


@pytest.mark.slow
def test_a_reseeded_script_repeats_itself_and_a_small_change_is_red(with_scripts):
    project = with_scripts()
    run = "run", "model=script", "model.file=habits.py", "model.args=reseeded", "steps=3", "timing.enabled=false"
    first = project.suite(*run, "baseline.missing=record").case
    assert first["status"] == "pass", explained(first)
    assert any("The seed that habits.py:" in note for note in first["notes"])
    assert finding(project.suite(*run).case, "drift")["brief"] == "identical"
    project.edit("habits.py", "kind(0.01,", "kind(0.0101,")
    assert finding(project.suite(*run).case, "drift")["status"] == "fail"
