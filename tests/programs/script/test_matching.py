import numpy as np
from hypothesis import given
from hypothesis import strategies as st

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
