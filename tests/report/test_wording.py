"""What every report must say."""

from dataclasses import replace

import pytest

from suite import checks
from suite.report import description, markdown, wording
from suite.schema.verdict import Finding, Site, Verdict
from tests import records
from tests.report.support import ONE_CAUSE, PASSED, case, every_report, missing

START_UP = """======================= Modified FLAGS detected =======================
FLAGS(name='FLAGS_enable_pir_in_executor', current_value=True, default_value=False)
=======================================================================
I1225 21:06:17.437022 12898 tcp_utils.cc:132] Successfully connected to 127.0.0.1:43907
"""
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\nKeyError: 1'
CHAIN = f"{TRACEBACK}\n\nDuring handling of the above exception, another exception occurred:\n\n{TRACEBACK}"


def red(**fields):
    return Verdict.of([case("fail", [replace(ONE_CAUSE[0], **fields), *ONE_CAUSE[1:]])], [])


def test_the_first_layer_is_named_with_its_code():
    site = Site("backward", "LayerNorm", "net.py:31", "net.py:44", "-eps=1e-5\n+eps=1e-3")
    texts = "blocks.0.norm (LayerNorm), in the backward pass", "defined at net.py:31, called at net.py:44", "+eps=1e-3"
    assert missing(red(layer="blocks.0.norm", site=site), *texts) == []
    assert missing(red(layer="", site=Site("forward", "Net")), "the model itself (Net)") == []
    assert missing(red(site=Site("exchange or update")), "the fault is in the exchange or the update") == []
    assert not any("irst layer" in text for text in every_report(red()).values())


def test_a_pass_says_which_checks_did_not_run():
    skipped = [Finding(check, "skipped", "the script cannot run alone") for check in ("loss", "gradients", "buffers")]
    verdict = Verdict.of([case(findings=[Finding("finite", "pass", "no NaN"), *skipped])], [])
    remark = "loss, gradients and buffers did not run: the script cannot run alone"
    assert wording.row(verdict.cases[0])[2] == "partly: 3 checks not run"
    assert missing(verdict, remark) == []
    assert remark in markdown.render(verdict).partition("<details>")[0]


def test_a_check_with_nothing_to_do_is_named_and_leaves_a_yes():
    verdict = Verdict.of([case(findings=[*PASSED, Finding("buffers", "skipped", "the model has no buffers")])], [])
    assert wording.row(verdict.cases[0])[2] == "yes (1e-07)"
    assert missing(verdict, "buffers did not run: the model has no buffers") == []


def test_a_loosened_limit_stands_under_the_verdict():
    warning = "This change lets memory rise by 1,000%."
    verdict = Verdict.of([case(warnings=[warning]), case(model="other", warnings=[warning])], [])
    assert missing(verdict, warning) == []
    for name, text in every_report(verdict).items():
        assert name == "junit" or f"PASS: 2 passed\n{warning}" in text, name


def test_a_lost_case_stands_under_the_verdict():
    verdict = replace(Verdict.of([case()], []), lost=["train.py script x2"])
    for name, text in every_report(verdict).items():
        assert ("" if name == "junit" else "PASS: 1 passed\n") + "Lost: train.py script x2." in text, name


def test_what_a_script_wrote_is_listed():
    paths = [f"runs/{number}.pdparams" for number in range(7)]
    assert missing(Verdict.of([case(written=paths[:1])], []), "Wrote runs/0.pdparams.") == []
    many = Verdict.of([case(written=paths, writes_discarded=True)], [])
    assert missing(many, "Threw away its writes to runs/0.pdparams,", "runs/4.pdparams and 2 more.") == []
    assert paths[-1] in every_report(many)["html"]


@pytest.mark.parametrize(
    ("discarded", "said"), [(True, "Threw away its writes to new; and its deletion of old."), (False, "Deleted old.")]
)
def test_a_deletion_is_not_called_a_write(discarded, said):
    assert (
        missing(Verdict.of([case(written=["new", "old"], deleted=["old"], writes_discarded=discarded)], []), said) == []
    )


def test_numbers_say_what_they_are():
    record = records.healthy()
    bigger = records.with_step(record, 1, 9, peak=2000 * records.MIB)
    growing = records.with_steps(record, 1, lambda step: {"held": step.step * 3 * records.MIB})
    figures = [wording.figures(checks.judge(each, records.baseline_of(record))[0]) for each in (bigger, growing)]
    assert figures == ["peak memory 2,000 MiB, limit 332 MiB", "growth at each step 3 MiB, limit 0.0625 MiB"]
    assert wording.figures(replace(ONE_CAUSE[0], observed=None)) == "relative error not finite, limit 1e-05"
    assert wording.figures(replace(ONE_CAUSE[0], measure="factor")) == "factor 1, limit 1e-05"
    absent = missing(Verdict.of([case(loss_gap=1e-6)], []), "The loss gap is the largest difference")
    assert [name for name, _ in absent] == ["junit"]  # which shows no table


@pytest.mark.parametrize(
    ("log", "quoted"),
    [
        (f"{START_UP}epoch 0\n{TRACEBACK}\n", TRACEBACK),
        (f"{START_UP}{TRACEBACK}\nretrying\n{CHAIN}", CHAIN),
        (f"{START_UP}epoch 0\nSegmentation fault", "epoch 0\nSegmentation fault"),
        (START_UP, START_UP.strip()),
    ],
)
def test_a_log_starts_at_the_traceback(log, quoted):
    assert wording.trimmed_log(log) == quoted


def test_no_report_quotes_paddles_start_up():
    for name, text in every_report(red(log=START_UP + TRACEBACK)).items():
        assert ("KeyError: 1" in text, "FLAGS" in text) == (True, False), name


def test_a_long_description_fits_and_keeps_the_red_cases():
    cases = [*(case(model=f"model{n}", run_id="0" * 32) for n in range(200)), case("fail", ONE_CAUSE, "last")]
    text = description.sweep(Verdict.of(cases, []), str, {})
    assert len(text) <= 5000
    assert ("| last " in text, text.endswith(description.CUT_SHORT)) == (True, True)
