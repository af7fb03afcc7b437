"""After a hang or an abort, the report names each side's collective and its line."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from suite.runtime.launch import parting
from suite.runtime.launch.blame import UpdateTally
from suite.schema.messages import WentOn
from suite.schema.record import Failure, Step
from suite.trace import collective_calls
from suite.trace.collective_calls import CollectiveCall
from tests.support import finding

SCRIPT = """
import sys, time

import numpy as np
import paddle
import paddle.distributed as dist

dist.init_parallel_env()
rank, mistake = dist.get_rank(), sys.argv[1]
paddle.seed(0)
net = paddle.DataParallel(paddle.nn.Linear(4, 1))
optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
for step, batch in enumerate(paddle.io.DataLoader(np.ones([64, 4], "float32") + rank, batch_size=2)):
    odd = step == 1 and dist.get_world_size() > 1 and rank == 0
    loss = net(batch).mean()
    if odd and mistake == "sleeps":
        time.sleep(600)
    if odd and mistake == "raises":
        raise KeyError("label")
    loss.backward()
    if odd and mistake == "extra":
        dist.all_reduce(loss.detach().clone())  # extra
    if odd and mistake == "sizes":
        dist.all_reduce(paddle.ones([300]))  # larger
    if dist.get_world_size() > 1:
        dist.all_reduce(loss.detach().clone())  # logged
    optimizer.step()
    optimizer.clear_grad()
"""


def at(text):
    return f"train.py:{next(n for n, line in enumerate(SCRIPT.splitlines(), 1) if text in line)}"


@pytest.fixture(scope="module")
def messages(new_project):
    project = new_project()
    project.write("train.py", SCRIPT)
    rows = {name: f"model.args={name}" for name in ("sizes", "extra", "sleeps", "raises")}
    cases = project.matrix(rows, "model=script", "model.file=train.py", "steps=4", "timeout=8", "device=cpu")
    assert {case["status"] for case in cases.values()} == {"fail"}
    return {name: finding(case, "completion")["message"] for name, case in cases.items()}


def test_calls_of_other_sizes_are_both_named(messages):
    both = f"rank 0 calls all_reduce of 300 float32 at {at('# larger')}, while rank 1 calls all_reduce of 1 float32"
    assert f"{both} at {at('# logged')}" in messages["sizes"]


def test_an_extra_call_is_named_though_it_went_through(messages):
    assert at("# extra") in messages["extra"] and at("# logged") in messages["extra"]


def test_the_backward_pass_that_waits_is_named_beside_the_line_that_keeps_it_waiting(messages):
    waits = f"rank 1 calls backward, which exchanges gradients, at {at('loss.backward')}"
    assert f"{waits}, while rank 0 calls none and is at {at('time.sleep')}" in messages["sleeps"]


def test_a_rank_that_crashes_by_itself_is_no_parting(messages):
    assert messages["raises"] == "rank 0 raised KeyError: 'label'"


def logged(calls):
    """`calls` are a rank's, each as its members, operation, size and line."""
    numbers = [[each[0] for each in calls[:order]].count(call[0]) for order, call in enumerate(calls)]
    rows = enumerate(zip(calls, numbers, strict=True))
    return [CollectiveCall(order, 0, call[0], number, *call[1:3], "int64", call[3]) for order, (call, number) in rows]


@given(st.integers(2, 12), st.lists(st.integers(1, 5), min_size=1, max_size=20), st.data())
def test_the_odd_rank_is_named_however_much_of_each_log_was_overwritten(world, sizes, data):
    healthy = [(collective_calls.spelled(list(range(world))), "broadcast", size, f"a.py:{size}") for size in sizes]
    odd, place = data.draw(st.integers(0, world - 1)), data.draw(st.integers(0, len(sizes) - 1))
    wrong = [*healthy[:place], (healthy[0][0], "barrier", 0, "b.py:1")]
    lost = data.draw(st.lists(st.integers(0, place), min_size=world, max_size=world))
    assert parting.describe({rank: logged(healthy)[lost[rank] :] for rank in range(world)}, {}) == ""
    said = parting.describe({r: logged(wrong if r == odd else healthy)[lost[r] :] for r in range(world)}, None)
    assert f"rank {odd} calls barrier of 0 int64 at b.py:1" in said and f"a.py:{sizes[place]}" in said


def test_of_groups_that_wait_the_one_whose_rank_waits_for_nobody_is_named():
    calls = {0: logged([("0,1", "reduce", 1, "a.py:1")]), 1: logged([("1,2", "reduce", 1, "a.py:2")]), 2: []}
    said = parting.describe(calls, {2: " and has ended"})
    assert said.endswith(
        "of ranks 1, 2: rank 1 calls reduce of 1 int64 at a.py:2, while rank 2 calls none and has ended"
    )


@given(st.lists(st.integers(0, 5000), min_size=1, max_size=9, unique=True), st.text(max_size=300))
def test_a_call_is_read_as_it_was_written(tmp_path_factory, ranks, line):
    call = CollectiveCall(5000, 1, collective_calls.spelled(ranks), 7, "all_reduce", 10**12, "bfloat16", line)
    file = tmp_path_factory.mktemp("calls") / "file"
    collective_calls.write(collective_calls.mapped(file), call)
    (read,) = collective_calls.read(file.read_bytes())
    assert (collective_calls.ranks(read.members), read[:-1]) == (ranks, call[:-1])
    assert line.endswith(read.line) and len(read.line) >= min(len(line), 30)


def test_a_call_that_only_one_rank_makes_before_its_update_is_no_skipped_update():
    tally, ended = UpdateTally(), Step(0, 0.0, {}, 0.0, 1, None, "", 0, 0)
    assert not (tally.heard(0, WentOn(0, "a.py:1", surely=False)) or tally.heard(1, ended))
    assert "rank 0 made no update" in tally.explained(hang := Failure("hung", "rank", 0, "it hung")).message
    assert "it went on at a.py:1" in copy.deepcopy(tally).heard(0, WentOn(0, "a.py:2")).message
    assert not tally.heard(0, ended)
    assert tally.explained(hang) == hang
