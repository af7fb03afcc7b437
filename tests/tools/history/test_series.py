"""The rates printed by `pytest -s -k rates` are those in docs/figures.md."""

import numpy as np
import pytest

from suite.tools.history import change_points
from suite.tools.history.series import LOSS, PAIRED, TIMED, VERIFIED, PastRun, over_commits

SERIES = 500
COMMITS = [f"{number:02}" * 20 for number in range(40)]
CREEP = 1.02 ** np.clip(np.arange(40) - 14, 0, 10)
"""Commits 15 to 24 each add 2%."""


def share(find, truth, noise, spikes=0.0):
    rng = np.random.default_rng(0)

    def measured():
        busy = (rng.random(len(truth)) < spikes) * rng.uniform(0.2, 1, len(truth))
        return truth * np.exp(rng.normal(0, noise, len(truth)) + busy)

    return sum(bool(find(measured(), 0.05)) for _ in range(SERIES)) / SERIES


@pytest.mark.parametrize(
    ("noise", "spikes", "least_found", "most_false"),
    [(0.01, 0, 1, 0), (0.05, 0, 0.99, 0.02), (0.1, 0, 0.7, 0.02), (0.2, 0, 0.05, 0.02), (0.03, 0.05, 0.98, 0.06)],
)
def test_rates_in_stored_step_times(noise, spikes, least_found, most_false):
    found, false = (share(change_points.in_levels, truth, noise, spikes) for truth in (CREEP, np.ones(40)))
    print(f"\nnoise {noise:.0%}, spikes {spikes:.0%}: found {found:.1%}, false {false:.1%}")
    assert found >= least_found and false <= most_false


@pytest.mark.parametrize(("noise", "least_found"), [(0.005, 0.99), (0.01, 0.7)])
def test_rates_in_paired_ratios(noise, least_found):
    found, false = (share(change_points.in_ratios, truth, noise) for truth in (CREEP[1:] / CREEP[:-1], np.ones(39)))
    print(f"\npaired, noise {noise:.1%}: found {found:.1%}, false {false:.1%}")
    assert found >= least_found and false <= 0.02


def test_a_creep_is_one_change_with_its_ends():
    (change,) = change_points.in_levels(CREEP, 0.05)
    assert (change.first, change.last) == (15, 24)
    assert change.size == pytest.approx(1.02**10 - 1)


def test_a_creep_is_found_with_no_flat_stretch_around_it():
    (change,) = change_points.in_levels(1.02 ** np.arange(11), 0.05)
    assert (change.first, change.last) == (1, 10)


def test_steps_stay_apart_and_name_their_commits():
    truth = np.repeat([1, 1.3, 1.7, 1.2], 12) * np.exp(np.random.default_rng(0).normal(0, 0.02, 48))
    changes = change_points.in_levels(truth, 0.05)
    assert [(each.first, each.last, each.size > 0) for each in changes] == [(12, 12, 1), (24, 24, 1), (36, 36, 0)]


@pytest.mark.parametrize("losses", [[2.3, 2.4], [2.3, 2.3, 2.3, 2.3, 2.4], [-1, -1, 0.5], [0, 0, 1]])
def test_a_loss_that_moves_at_the_newest_commit_is_marked(losses):
    (change,) = change_points.in_levels(losses, 0.001, exact=True)
    assert (change.first, change.after) == (len(losses) - 1, pytest.approx(losses[-1]))


def test_a_small_bias_of_the_pairing_does_not_add_up_to_a_change():
    assert change_points.in_ratios([1.003] * 200, 0.05) == []


def run(number, started=0, hardware="cpu", paddle="3.3", against=None, key="key", seed="0", **metrics):
    params = {"model": "net", "strategy": "single", "world_size": "1", "seed": seed}
    against = None if against is None else COMMITS[against]
    return PastRun(f"run{number}", started, key, hardware, paddle, COMMITS[number], params, metrics, against)


def values(series):
    return {track.metric: track.values for track in series.tracks}


def test_git_orders_the_commits_and_a_median_combines_their_runs():
    runs = [run(1, 0, loss=5), run(0, 1, loss=1), run(0, 2, loss=9), run(0, 3, loss=2), run(2, 4, loss=np.nan)]
    assert [values(each) for each in over_commits(runs, COMMITS, 200)] == [{LOSS: [2, 5]}]
    assert [values(each) for each in over_commits(runs, [], 200)] == [{LOSS: [5, 2]}]


def test_hardware_and_settings_each_have_their_own_series():
    runs = [run(0, loss=1), run(1, hardware="gpu", loss=2), run(2, key="other", seed="1", loss=3)]
    assert [(each.title, each.hardware, values(each)[LOSS]) for each in over_commits(runs, COMMITS, 200)] == [
        ("net single x1 seed=0", "cpu", [1]),
        ("net single x1 seed=0", "gpu", [2]),
        ("net single x1 seed=1", "cpu", [3]),
    ]


def test_a_paddle_upgrade_stays_in_the_series_but_builds_side_by_side_do_not():
    upgrade = [run(0, paddle="2.6", loss=1), run(1, loss=2)]
    both = [run(number, paddle=paddle, loss=1) for number in (0, 1) for paddle in ("2.6", "3.3")]
    assert [len(over_commits(runs, COMMITS, 200)) for runs in (upgrade, both)] == [1, 2]


def test_verified_steps_never_fill_a_gap_among_timed_ones():
    runs = [run(n, **{VERIFIED: 3.0} | ({TIMED: 1.0} if n >= 10 else {})) for n in range(20)]
    (series,) = over_commits(runs, COMMITS, 200)
    assert values(series) == {TIMED: [1.0] * 10, VERIFIED: [3.0] * 20}


def test_only_ratios_that_do_not_overlap_are_multiplied():
    spans = [(2, 0, 2.0), (3, 2, 1.5), (4, 0, 3.0), (5, None, 7.0), (6, 6, 7.0), (8, 7, 2.0)]
    (series,) = over_commits([run(n, against=old, **{PAIRED: ratio}) for n, old, ratio in spans], COMMITS, 200)
    assert values(series) == {PAIRED: [2.0, 3.0, 6.0]}
