"""`strategy.fleet.KEY`, and the matrix that pairs the switches."""

import runpy

import pytest
from paddle.distributed import fleet

from suite.errors import UsageError
from suite.programs.strategies import switches
from tests.support import REPOSITORY


@pytest.mark.parametrize(
    "typed",
    [
        {"hybrid_configs": {"sharding_configs": {"split_param": True}}},
        {"sharding_configs": {"split_param": True}},
        {"split_param": True},
    ],
)
def test_a_switch_reaches_paddle_by_its_name_or_the_end_of_it(typed):
    assert switches.apply(fleet.DistributedStrategy(), typed).hybrid_configs["sharding_configs"].split_param


def test_outer_switches_and_lists():
    strategy = switches.apply(
        fleet.DistributedStrategy(), {"find_unused_parameters": True, "amp_configs": {"custom_white_list": ["a"]}}
    )
    assert strategy.find_unused_parameters and list(strategy.amp_configs["custom_white_list"]) == ["a"]


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ({"split_params": True}, "not a switch.*split_param"),
        ({"hybrid_configs": {"pp_configs": {"delay_scale_los": True}}}, "not a switch.*delay_scale_loss"),
        ({"hybrid_configs": True}, "not a switch"),
        ({"release_gradients": True}, "could be any of"),
        ({"split_param": "yes"}, "must be of type bool"),
        ({"comm_buffer_size_MB": 2**70}, "comm_buffer_size_MB"),
        ({"hybrid_configs": {"mp_degree": 2}}, "strategy's own keys"),
    ],
)
def test_a_wrong_name_or_value_is_refused(typed, words):
    with pytest.raises(UsageError, match=words):
        switches.apply(fleet.DistributedStrategy(), typed)


def test_the_matrix_is_the_one_that_its_program_writes():
    program = runpy.run_path(str(REPOSITORY / "benchmarks/options_matrix.py"))
    written = program["FILE"].read_text()
    assert written == program["text"]()
    assert all(switch in written for switch in program["SWITCHES"])
