"""Habits that are wrong on one rank too: each is named with its step and line, and none of its look-alikes is."""

import re
from pathlib import Path

import pytest

from tests.support import explained

SOURCE = Path(__file__).with_name("files").joinpath("conduct.py").read_text().splitlines()
EVAL, NORMS, ORDER, FILE = "in eval mode", "moves batch norm", "same order", "several ranks write weights."
WEIGHTS, RANKS, SAMPLES = "from other weights", "on every rank", "worker yields the same"
WRONG = {
    "left same_order all_save averaged carried augmented one_seed noise": [
        (EVAL, 3, "eval"),
        (ORDER, 2, "loader"),
        (FILE, 2, "save"),
        (WEIGHTS, 2, "swap"),
        ("holds 3 micro-batches", 2, "divide"),
        (RANKS, 0, "samples"),
        (RANKS, 0, "noise"),
    ],
}
RIGHT = ["frozen_norm own_files swapped_back reweighted augmented shared_out unshuffled precise_norm"]
MORE_WRONG = {
    "no_eval evaluation_seeds stream": [(NORMS, 10, "evaluation"), (SAMPLES, 0, "stream")],
    "left functional pickled": [(EVAL, 5, "eval"), (FILE, 5, "pickle")],
    "left evaluates_first flushed": [(EVAL, 0, "eval"), ("holds 1 micro-batch,", 2, "divide")],
    "head_only host_noise one_seed": [(EVAL, 5, "eval"), (RANKS, 0, "host")],
    "no_loader same_order no_eval": [(ORDER, 5, "permutation"), (NORMS, 5, "evaluation")],
    "no_eval with_gradients": [(NORMS, 5, "evaluation")],
    "evaluation_seeds": [("same random numbers as at step 5", 10, "reseed")],
    "workers augmented own_generator": [("worker draws", 0, "samples"), ("the epoch before", 5, "samples")],
    "stream shuffled_apart": [(SAMPLES, 0, "stream")],
    "stream divided fixed_shuffle": [(ORDER, 6, "stream's shuffle")],
    "hapi same_order all_save augmented one_seed": [(ORDER, 5, "fit"), (FILE, 5, "save"), (RANKS, 0, "samples")],
}
MORE_RIGHT = [
    "left plain dropped distributed",
    "linear_probe left evaluates_first by_length",
    "frozen_late clipped same_order shuffles_itself",
    "pseudo_labels seeds_each_sample one_seed unshuffled",
    "no_loader unshuffled pseudo_labels",
    "workers augmented frozen_before head_only",
    "stream divided shuffled_apart",
    "hapi",
]


@pytest.fixture(scope="module")
def cases(swept):
    return swept("conduct.py", [*WRONG, *RIGHT], "steps=12", "verify.reference=none")


@pytest.fixture(scope="module")
def more(swept):
    return swept("conduct.py", [*MORE_WRONG, *MORE_RIGHT], "steps=12", "verify.reference=none")


def said(texts):
    return [each for each in texts if "At step " in each]


def assert_warned(case, expected):
    warnings = said(case["warnings"])
    assert case["status"] == "pass", explained(case)
    for text, step, mark in expected:
        line = next(number for number, each in enumerate(SOURCE, 1) if each.endswith(f"  # {mark}"))
        where = re.compile(rf"At step {step}, .*conduct\.py:{line}\b")
        assert any(text in each and where.match(each) for each in warnings), (text, step, line, warnings)
    assert len(warnings) == len(expected), warnings


@pytest.mark.slow
@pytest.mark.parametrize("words", [*WRONG, *RIGHT])
def test_just_its_habits_are_named(cases, words):
    assert_warned(cases[words], WRONG.get(words, []))


@pytest.mark.long
@pytest.mark.parametrize("words", [*MORE_WRONG, *MORE_RIGHT])
def test_so_they_are_in_other_forms(more, words):
    assert_warned(more[words], MORE_WRONG.get(words, []))
