"""A device runs what it is given later, and the clock must not book a wait for other ranks as a rank's work."""

import pytest

from suite.capture import clock
from tests.records import composed


@pytest.mark.parametrize("verifying", [True, False])
def test_a_wait_that_backward_queued_is_not_the_ranks_own_time(monkeypatch, verifying):
    time = {"now": 1.0, "queued": 0.0}

    def synchronize(case):
        time.update(now=time["now"] + time["queued"], queued=0.0)

    monkeypatch.setattr(clock, "perf_counter", lambda: time["now"])
    monkeypatch.setattr(clock.local, "await_computation", synchronize)
    timer = clock.Clock(composed(), (lambda: None) if verifying else None, profiling=True)
    with timer.phase("backward"):
        time["now"] += 2
        timer.gradient_ready()
        time["queued"] = 50.0
    assert timer.own(timer.stop()[0]) == 2
