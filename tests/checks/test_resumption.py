import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from suite.capture.script import resume_points
from suite.checks import resumption
from suite.schema.messages import Marked
from suite.trace.kinds import Key, Kind
from suite.trace.placements import FlatShard, Shard, part_of
from suite.trace.steps import Local


@given(saved=st.integers(1, 5), lost=st.sampled_from([None, "moment1", "learning rate", "buffer"]))
def test_a_resumed_script_is_held_to_the_update_whose_weights_it_has(saved, lost):
    def marks(step):
        return {(kind, "w"): f"{kind} {step}" for kind in ("weight", "moment1", "learning rate", "buffer")}

    loaded = [Marked(0, marks(saved) | ({(lost, "w"): "other"} if lost else {}))]
    by_update = {step: resumption.differences([Marked(step, marks(step))], loaded) for step in range(1, 6)}
    assert resumption.landing(by_update, [5]) == saved
    found = [each[2] for each in resumption.lost(by_update[saved])]
    assert found == ([lost] if lost in ("moment1", "learning rate") else [])
    assert bool(resumption.spared(by_update[saved])) == (lost == "buffer")


def cut(whole, parts, how):
    def placed(number):
        if how == "flat":
            return (FlatShard("sharding", *(whole.size // parts * each for each in (number, number + 1)), whole.shape),)
        return () if how == "whole" else (Shard.even("mp", how, whole.shape[how] // parts, number, parts),)

    return [(part_of(whole, placed(number)), placed(number)) for number in range(parts)]


def marked(parts):
    key = Key(Kind.WEIGHT, "w")
    return [Marked(1, resume_points.of(Local({key: part}, {key: cuts}), any_layout=True)) for part, cuts in parts]


LAYOUTS = st.tuples(st.sampled_from([2, 4]), st.sampled_from(["whole", "flat", -1, -2]))


@given(then=LAYOUTS, now=LAYOUTS, element=st.integers(0, 30))
def test_on_other_ranks_a_tensor_is_the_same_however_it_is_cut_until_two_elements_swap(then, now, element):
    whole = np.random.default_rng(0).standard_normal((4, 8)).astype("float32")
    unbroken = marked(cut(whole, *then))
    assert resumption.on_other_ranks(unbroken, marked(cut(whole, *now))) == []
    whole.flat[[element, 31]] = whole.flat[[31, element]]
    assert resumption.on_other_ranks(unbroken, marked(cut(whole, *now))) == [(1, 0, "weight", "w")]
