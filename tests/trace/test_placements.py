import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from suite.patches import Patches, made
from suite.trace import nests
from suite.trace.placements import FlatShard, Partial, Shard, assemble, part_of


@st.composite
def spans(draw, size):
    edges = [0, *sorted(draw(st.sets(st.integers(1, size - 1), max_size=3))), size]
    return list(zip(edges, edges[1:]))  # noqa: B905, RUF007


@given(st.data(), st.lists(st.integers(2, 5), min_size=2, max_size=3), st.booleans())
def test_uneven_shards_and_flat_shards_of_them_make_up_the_whole(data, shape, flat):
    whole = np.arange(1, np.prod(shape) + 1, dtype="f4").reshape(shape)
    dim, layouts = data.draw(st.integers(-len(shape), -1)), []
    for start, stop in data.draw(spans(shape[dim])):
        shard = Shard("mp", dim, start, stop, shape[dim])
        held = shard.of(whole)
        cuts = data.draw(spans(held.size))
        layouts += [(shard, FlatShard("sharding", *cut, held.shape)) for cut in cuts] if flat else [(shard,)]
    parts = {layout: part_of(whole, layout).copy() for layout in layouts}
    assert np.array_equal(assemble(parts), whole)
    if len(parts) > 1:
        lost = parts.pop(layouts[-1])
        assert np.count_nonzero(assemble(parts) != whole) == lost.size


def test_partial_terms_add_up():
    terms = {(Partial("mp", number),): np.full(3, number + 1.0) for number in range(3)}
    assert assemble(terms).tolist() == [6, 6, 6]


NESTS = st.recursive(
    st.integers(), lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(max_size=2), inner)
)


@given(NESTS)
def test_a_nest_is_rebuilt_from_its_leaves(nest):
    assert nests.refilled(nests.mapped(str, nest), nests.leaves(nest)) == nest


def test_patches_are_undone_and_stay_on_record():
    class Base:
        def answer(self):
            return 1

    class Derived(Base):
        pass

    with Patches("a test") as patches:
        for _ in range(2):
            patches.around(Derived, "answer")(lambda original, self: original(self) + 1)
        assert (Derived().answer(), Base().answer()) == (3, 1)
    assert "answer" not in vars(Derived)
    assert made()["a test"] == ["Derived.answer"]
