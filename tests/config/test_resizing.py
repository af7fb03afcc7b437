"""The layout that `verify.resume_world_size` gives."""

import pytest

from suite.config.resizing import resized
from suite.errors import UsageError
from tests.records import composed

HYBRID = "model=tiny_gpt strategy=hybrid strategy.dp=2 strategy.mp=2 world_size=4"


@pytest.mark.parametrize(
    ("typed", "size", "strategy", "degrees"),
    [
        ("strategy=data_parallel", 4, "data_parallel", {"dp": 4}),
        ("strategy=single", 2, "data_parallel", {"dp": 2}),
        ("model=tiny_gpt strategy=tensor_parallel", 4, "tensor_parallel", {"mp": 4}),
        (HYBRID, 2, "hybrid", {"mp": 2}),
        (HYBRID, 1, "single", {}),
    ],
)
def test_one_axis_changes(typed, size, strategy, degrees):
    case = resized(composed(*typed.split(), f"verify.resume_world_size={size}"))
    assert (case.world_size, case.strategy.name, case.verify.resume) == (size, strategy, True)
    assert {axis: degree for axis, degree in case.mesh.axes.items() if degree > 1} == degrees


@pytest.mark.parametrize(("typed", "size", "words"), [(HYBRID, 3, "cannot be reached"), ("", 9, "too small")])
def test_a_size_that_cannot_work_is_refused(typed, size, words):
    with pytest.raises(UsageError, match=words):
        composed(*typed.split(), f"verify.resume_world_size={size}")
