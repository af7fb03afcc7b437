"""Runs' names and descriptions."""

import shlex
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from suite.report import description
from tests.report.support import case


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("optimizer.weight_decay={}", ["0.001", "0.002"]),
        ("model.file=examples/detection/{}/train.py", ["yolo", "detr"]),
        ("model.args='--learning_rate {} --epochs 2'", ["0.1", "0.2"]),
    ],
)
def test_a_name_starts_with_what_tells_a_case_from_the_rest(key, values):
    cases = [case(variant=key.format(value)) for value in values]
    assert description.told_apart(cases) == [f"{v} · {each.title}" for v, each in zip(values, cases, strict=True)]


@settings(max_examples=30, deadline=None)
@given(st.lists(st.text("a =/'\"$\\*", max_size=12).flatmap(lambda s: st.sampled_from([s, s * 20])), max_size=4))
def test_a_long_command_is_narrow_and_a_shell_reads_it_as_it_was(words):
    verdict = replace(case(), command=shlex.join(["printf", "%s|", "x", *words]))
    (block,) = (each.content for each in MarkdownIt().parse(description.case(verdict, [], {})) if each.tag == "code")
    assert max(map(len, block.splitlines())) <= 80
    assert subprocess.check_output(["sh", "-c", block], text=True) == "|".join(["x", *words, ""])


@pytest.mark.parametrize("role", ["", "baseline", "unmerged baseline"])
@pytest.mark.parametrize(
    "words", ["mnist_cnn x2", "0.1 · mnist_cnn x2", "baseline 2 · script x2 model.args=baseline 2"]
)
def test_a_name_gives_back_its_role_and_keeps_its_values_first(words, role):
    named = description.name("abcdef", words, role)
    assert description.parts(SimpleNamespace(info=SimpleNamespace(run_id="abcdef", run_name=named))) == (role, words)
    assert "·" not in words or named.startswith(f"abcd {words.partition('·')[0]}")
