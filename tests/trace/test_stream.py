"""What travels from the ranks to the reference, and what need not."""

import threading

import numpy as np
import pytest

from suite.trace import spill
from suite.trace.arriving import RankGoneError
from suite.trace.digests import quick
from suite.trace.kinds import Key, Kind
from suite.trace.mesh import Position
from suite.trace.steps import Held, RankStep
from suite.trace.stream import Inbox, Outbox

GRADIENT, WEIGHT = Key(Kind.GRADIENT, "w"), Key(Kind.WEIGHT, "w")
ONES, TWOS = (np.full(spill.LARGE // 4, value, np.float32) for value in (1, 2))


def two_ranks():
    """Each deposits its gradient, and reports a weight that the reference should foresee."""
    inbox, outboxes, gone = Inbox("127.0.0.1", 2), [], []

    def rank(number):
        outboxes.append(outbox := Outbox(inbox.listener.address, number))
        outbox.deposit(quick(ONES), ONES)
        held = {GRADIENT: Held(quick(ONES)), WEIGHT: Held(quick(TWOS))}
        outbox.send(RankStep(0, Position(), held, foreseeable=frozenset([quick(TWOS)])), {WEIGHT: TWOS})
        gone.append(number)
        outbox.close()

    for number in range(2):
        threading.Thread(target=rank, args=[number], daemon=True).start()
    return iter(inbox), outboxes, gone


@pytest.mark.parametrize(("worked_out", "travelled"), [(TWOS.copy(), 1), (np.nextafter(TWOS, 3), 2)])
def test_a_deposit_travels_once_and_a_foreseen_tensor_only_if_it_is_another(worked_out, travelled):
    steps, _, gone = two_ranks()
    now = next(steps)
    assert np.array_equal(now.recognised(worked_out), worked_out) and not gone
    assert list(steps) == []
    assert np.array_equal(now.of(1, GRADIENT), ONES) and np.array_equal(now.of(1, WEIGHT), TWOS)
    assert now.received == travelled * spill.LARGE


def test_ranks_that_die_while_they_wait_are_no_error_of_the_references():
    steps, outboxes, _ = two_ranks()
    now = next(steps)
    for outbox in outboxes:
        outbox.close()
    with pytest.raises(RankGoneError):
        now.complete()


def test_only_what_cannot_change_is_worked_out_once():
    calls = []
    total, changing = spill.remembered(lambda array: calls.append(1) or array.sum()), ONES.copy()
    assert total(changing) == ONES.size
    changing *= 2
    sealed = spill.sealed(changing)
    assert (total(sealed), total(sealed), len(calls)) == (2 * ONES.size, 2 * ONES.size, 2)
