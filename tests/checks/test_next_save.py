"""What a resumed script's next save is held to."""

from suite.checks.next_save import NextSave
from suite.schema.messages import Save


def saved(**numbers):
    return Save(numbers={("last", name): value for name, value in numbers.items()})


def test_only_a_number_that_moves_and_repeats_is_held_to():
    first = {"epoch": 0, "start": 0, "made": 5, "best": 0.5, "score": float("nan")}
    wanted = NextSave(saved(**first), saved(**first | {"made": 6}), saved(**first | {"epoch": 1, "made": 7}))
    found = saved(epoch=0, start=1, made=9, best=0.25, score=float("nan"))
    assert dict(wanted.numbers(found, counters_only=False)).keys() == {"epoch in last", "best in last"}
    assert dict(wanted.numbers(found, counters_only=True)) == {"epoch in last": "0, where the unbroken run saved 1"}


def test_a_number_in_a_name_may_be_a_time_but_may_not_fall_behind():
    first, wanted = Save(names={"#/#.pd": (1200, 0)}), Save(names={"#/#.pd": (1201, 1)})
    save = NextSave(first, first, wanted)
    assert not list(save.numbers(Save(names={"#/#.pd": (1202, 1)}), False))
    assert list(save.numbers(Save(names={"#/#.pd": (1202, 0)}), False))
