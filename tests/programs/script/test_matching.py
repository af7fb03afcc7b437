import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from suite.checks import resumption
from suite.reference.script import matching
from suite.trace.kinds import Key, Kind
from suite.trace.mesh import Position
from suite.trace.placements import Shard
from suite.trace.steps import Held, RankStep, Snapshot


@given(ranks=st.integers(2, 4), query=st.integers(1, 4), key=st.integers(1, 4))
def test_some_layout_undoes_a_fusion_that_each_rank_made_of_its_own_slices(ranks, query, key):
    parts = np.split(np.arange((query + 2 * key) * ranks), [query * ranks, (query + key) * ranks])
    side_by_side = np.concatenate([np.split(part, ranks)[rank] for rank in range(ranks) for part in parts])
    cuts = {"qkv": Shard.even("mp", -1, query + 2 * key, 0, ranks), "out": Shard.even("mp", -2, query, 0, ranks)}
    held = {Key(Kind.START, name): Held("", (cut,)) for name, cut in cuts.items()}
    plain, *others = matching.layouts(Snapshot([RankStep(0, Position(), held)], {}))
    assert plain == {}
    assert any(np.array_equal(side_by_side[layout["qkv"]], np.concatenate(parts)) for layout in others)


@given(saved=st.integers(1, 5), lost=st.sampled_from([None, "moment1", "learning rate", "buffer"]))
def test_a_resumed_script_is_held_to_the_step_whose_weights_it_has(saved, lost):
    def digests(step):
        return {(kind, "w"): f"{kind} {step}" for kind in ("weight", "moment1", "learning rate", "buffer")}

    loaded = digests(saved) | ({(lost, "w"): "other"} if lost else {})
    found, notes = resumption.compare({step: [digests(step)] for step in range(6)}, [loaded], 5)
    assert found.step == saved
    assert [each[2] for each in found.differences] == ([lost] if lost in ("moment1", "learning rate") else [])
    assert bool(notes) == (lost == "buffer")
