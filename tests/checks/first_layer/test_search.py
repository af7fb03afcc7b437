"""The search, on hand-made recordings of a model that calls `a`, then `b`."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from suite import checks
from suite.callers import PADDLE, USER, Line
from suite.checks.first_layer import Pair, Search
from suite.schema.record import Arithmetic, Diagnosis, Setup
from suite.schema.verdict import Finding
from suite.trace.activations import Call, Crossing, Recording, Sublayer
from suite.trace.marginals import Marginals
from suite.trace.mesh import Position
from suite.trace.site import Site
from tests.records import baseline_of, healthy, with_comparison

TENSOR = np.random.default_rng(0).standard_normal((4, 8))
POINTS = "in", "a in", "a out", "b in", "b out", "out"


def off(error, tensor=TENSOR):
    return Marginals.of(tensor * (1 + error))


def recorded(forward=(0,) * 6, backward=(0,) * 6, tensor=TENSOR, **fields):
    """The relative errors at each of POINTS."""
    at = [Crossing(n, [off(forward[n], tensor)], {0: off(backward[n], tensor)}) for n in range(6)]
    spans = {"": (None, 0, 5), "a": (0, 1, 2), "b": (0, 3, 4)}
    calls = [Call(name, parent, None, at[a], at[b], backward=9) for name, (parent, a, b) in spans.items()]
    given = {"weights": {"a.weight": off(0)}, "gradients": {"a.weight": off(0)}} | fields
    return replace(Recording(0, Position(), calls), **given)


def since(point, error=1e-2):
    return [error * (number >= POINTS.index(point)) for number in range(6)]


def until(point, error=1e-2):
    return [error * (number <= POINTS.index(point)) for number in range(6)]


def search(*ours, check="gradients", theirs=None, record=None, observed=1e-2, whole=True, **options):
    theirs = theirs or recorded()
    failure = Finding(check, "fail", "wrong", 0, 0, None if check == "loss" else "a.weight", observed)
    pairs = [Pair(n, each, each if check == "finite" else theirs, whole, **options) for n, each in enumerate(ours)]
    return Search(record or healthy(), [failure], pairs).run()


def named(*ours, **options):
    layer, site = search(*ours, **options)
    return layer, site.phase


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        (recorded(since("a out"), until("out")), ("a", "forward")),
        (recorded(since("b out")), ("b", "forward")),
        (recorded(since("b in")), ("", "forward")),
        (recorded(since("out")), ("", "forward")),
        (recorded(since("in")), (None, "data")),
        (recorded(backward=until("b in")), ("b", "backward")),
        (recorded(backward=until("a out")), ("", "backward")),
        (recorded(backward=until("out")), (None, "loss")),
        (recorded(gradients={"a.weight": off(1e-2)}), ("a", "backward")),
        (recorded(), (None, "exchange or update")),
        (recorded([0, 0, 6e-6, 6e-6, 1.5e-5, 1.5e-5]), ("a", "forward")),  # past the limit only a layer later
        (recorded([0, 0, 1e-6, 1e-6, 1e-3, 1e-3]), ("b", "forward")),
        (recorded([1e-6, 2e-6, 4e-6, 8e-6, 16e-6, 32e-6]), (None, "exchange or update")),  # rounding gathers
        (recorded([0, 0, 4e-3, 4e-3, 0.1, 0.1], precision="bf16"), ("b", "forward")),
        (recorded(since("a out"), weights={"a.weight": off(1e-2)}), (None, "exchange or update")),
        (recorded(since("a out"), weights={"a.weight": off(1e-7)}), ("a", "forward")),
        (
            recorded(backward=[1023] * 6, gradients={"a.weight": off(1023)}, loss_scale=1024),
            (None, "exchange or update"),
        ),
    ],
)
def test_where_it_begins(ours, expected):
    assert named(ours) == expected


def test_a_loss_that_differs_alone_is_not_laid_to_the_exchange():
    assert named(recorded(), check="loss") == (None, "loss")


def test_weights_that_differ_from_the_other_versions_name_their_layer_only_at_the_start():
    ours = recorded(since("a out"), weights={"a.weight": off(1e-2)})
    assert named(ours, check="drift", whole=False) == ("a", "weights")
    assert named(replace(ours, step=3), check="drift", whole=False) == (None, "exchange or update")


def test_ranks_that_cut_a_global_batch_hold_slices_and_terms():
    terms = TENSOR * 3, -TENSOR
    ranks = [
        recorded(backward=[1] * 6, tensor=half, gradients={"a.weight": Marginals.of(term)})
        for half, term in zip(np.split(TENSOR, 2), terms, strict=True)
    ]
    assert named(*ranks, shards=2) == (None, "exchange or update")
    ranks[1] = recorded(since("b out"), [1] * 6, TENSOR[2:])
    assert named(*ranks, shards=2) == ("b", "forward")


def test_a_term_of_a_sum_is_no_fault_if_the_parent_completes_it():
    position = Position(0, {"mp": 0})
    assert named(recorded([0, 0, -0.5, 0, 0, 0], until("b in"), position=position)) == ("b", "backward")
    assert named(recorded(since("a out", -0.5), position=position)) == ("a", "forward")


def test_a_stage_that_is_handed_something_else_blames_the_exchange():
    whole = recorded(since("b in"))
    first, second = (
        replace(whole, calls=[replace(call, parent=None)], position=Position(0, {"pp": stage}))
        for stage, call in enumerate(whole.calls[1:])
    )
    assert "between the stages" in search(first, second)[1].evidence


def test_a_relu_that_tips_does_not_explain_doubled_gradients():
    record, ours = healthy(setup=Setup(arithmetic=Arithmetic(same=False))), recorded(backward=until("b in", 1e-3))
    assert named(ours, record=record, observed=1.0) == (None, "exchange or update")
    assert named(ours, record=record, observed=1e-3) == ("b", "backward")


def test_the_first_output_that_is_not_finite():
    ours = recorded([0, 0, 0, 0, np.nan, np.nan], [np.nan] * 6)
    ours.calls[1].inputs.values.append(Marginals.of(np.array([0, -np.inf])))  # a mask
    assert named(ours, check="finite") == ("b", "forward")


def test_a_recording_with_something_missing_clears_no_layer():
    assert search(recorded(complete=False)) is None
    assert search(recorded(gradients={})) is None
    assert named(recorded(since("a out"), complete=False)) == ("a", "forward")


def test_of_a_long_change_the_lines_nearest_to_the_layer_are_shown():
    sublayers = {"a": Sublayer("Linear", Line(PADDLE, "paddle/common.py", 1), Line(USER, "net.py", 500))}

    def text(word):
        return {"net.py": "".join(f"{n} {word * (n % 10 == 0)}\n" for n in range(1, 1000)), "paddle/common.py": word}

    ours, theirs = recorded(since("a out"), sources=text("new")), recorded(sources=text("old"))
    ours, theirs = (replace(each, sublayers=sublayers) for each in (ours, theirs))
    site = search(ours, theirs=theirs, check="drift", whole=False)[1]
    assert (site.defined, "+500 new" in site.changes, "paddle" in site.changes) == ("net.py:500", True, False)
    assert len(site.changes.splitlines()) < 70


@pytest.mark.parametrize(("step", "against"), list(itertools.product([2, 3], [None, "the baseline", "another"])))
def test_a_stored_diagnosis_goes_only_with_the_failure_that_it_explains(step, against):
    record = with_comparison(healthy(), "gradients", 2, distance=1.0)
    record = replace(record, diagnosis=Diagnosis(step, "a", Site("forward"), against))
    layers = [finding.layer for finding in checks.judge(record, baseline_of(healthy()))]
    assert layers[0] == ("a" if step == 2 and against != "another" else None)
    assert not any(layers[1:])
