from hypothesis import given
from hypothesis import strategies as st

from suite.gate import shortening
from suite.schema.course import Course, Feeder

SHARDS, BATCHES, LENGTHS = st.integers(1, 8), st.integers(1, 64), st.integers(1, 100_000)


def divided(length, shards, batch, **fields):
    """As `DistributedBatchSampler` divides it."""
    return Feeder("Set", length, length, batch, -(-length // (shards * batch)), shards, **fields)


@given(LENGTHS, SHARDS, BATCHES, st.integers(1, 4))
def test_an_epoch_keeps_two_updates_and_its_remainder(length, shards, batch, accumulated):
    courses = [Course((divided(length, shards, batch, trains=True, accumulated=accumulated),))] * shards
    plan, update = shortening.planned(courses, shards), shards * batch * accumulated
    short = plan.lengths[f"Set {length}"]
    assert short == (2 * update + length % update if length >= 3 * update else length)
    assert shortening.steps(plan, courses, 3) == 3 * -(-short // update)


@given(LENGTHS, SHARDS, BATCHES)
def test_an_evaluation_is_padded_as_the_real_one_is(length, shards, batch):
    short = shortening.planned([Course((divided(length, shards, batch),))] * shards, shards).lengths[f"Set {length}"]
    assert short % (shards * batch) == length % (shards * batch)
    assert min(length, max(16, shards * batch)) <= short < 2 * (16 + 2 * shards * batch)


@given(st.integers(30, 10_000), BATCHES)
def test_ranks_with_shares_of_their_own_drop_as_many_batches(length, batch):
    own = [divided(each, 1, batch, trains=True) for each in (length, length - 1)]
    (more,), (fewer,) = shortening.planned([Course((each,)) for each in own], 2).training
    assert (more.batches - fewer.batches, more.shown - fewer.shown) == (own[0].batches - own[1].batches, 1)


def test_a_test_set_that_each_rank_cuts_out_stays_whole_and_so_does_a_copys():
    training = Feeder("Rows", 800, 800, 4, 100, 2, trains=True)
    courses = [Course((training, divided(500, 1, 4, turn=1, fingerprint=rank))) for rank in "ab"]
    plan = shortening.planned(courses, 2)
    assert (plan.lengths, plan.unit) == ({"Rows 800": 16, "Set 500": 500}, 0)


def test_a_set_that_was_met_late_is_shortened_again_only_if_the_guess_lost_its_remainder():
    training = Feeder("Rows", 800, 800, 4, 100, 2, trains=True)
    plan = shortening.planned([Course((training,))] * 2, 2)

    def corrected(batch):
        met = Feeder("Set", 203, 19, batch, -(-19 // (2 * batch)), 2, turn=1)
        return shortening.corrected(plan, [Course((met,))] * 2, 2)

    assert corrected(4) is None
    assert corrected(5).lengths == {"Rows 800": 16, "Set 203": 23}
