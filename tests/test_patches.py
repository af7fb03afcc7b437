import sys
from itertools import permutations

import pytest

from suite.patches import Patches


@pytest.mark.parametrize("order", list(map("".join, permutations("abc"))))
def test_a_lifted_wrapper_is_passed_by_wherever_it_lies(order):
    class Owner:
        def call(self):
            return "", sys._getframe()

    def calls(result):
        frame, count = result[1], 0
        while frame is not sys._getframe(1):
            frame, count = frame.f_back, count + 1
        return result[0], count

    patches = {name: Patches(name) for name in "abc"}
    for name, each in patches.items():

        @each.around(Owner, "call")
        def _(call, owner, name=name):
            heard, frame = call(owner)
            return heard + name, frame

    left = "abc"
    for name in order:
        patches[name].lift()
        left = left.replace(name, "")
        assert calls(Owner().call()) == (left, 1 + 2 * len(left))
