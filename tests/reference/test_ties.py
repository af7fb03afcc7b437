"""The reference follows the ranks' choice of experts only where rounding could have made it."""

import numpy as np
import paddle
import pytest

from suite.reference import ties


@pytest.mark.parametrize(
    ("third", "theirs", "taken"),
    [(0.3 - 3e-8, [0, 2], [0, 2]), (0.2999, [0, 2], [0, 1]), (0.3 - 3e-8, [0, 9], [0, 1]), (0.1, [0, 1], [0, 1])],
)
def test_a_choice_is_followed_only_on_the_edge(third, theirs, taken):
    scores = paddle.to_tensor([[0.4, 0.3, third]], stop_gradient=False)
    weights, choices = ties.settled(scores, -1, paddle.topk(scores, 2), np.array([theirs]))
    weights.sum().backward()
    assert choices.tolist() == [taken]
    assert np.flatnonzero(scores.grad.numpy()).tolist() == taken


def test_one_expert_cannot_be_chosen_twice():
    scores = paddle.to_tensor([[0.5, 0.5, 0.0]])
    assert sorted(ties.settled(scores, -1, paddle.topk(scores, 2), np.array([[0, 0]]))[1].tolist()[0]) == [0, 1]
