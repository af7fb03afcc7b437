"""A script is resumed from its first save, and followed to its next."""

import pytest

from tests.support import explained, finding

SCRIPT = "model=script", "model.file=resuming.py", "timing.enabled=false", "verify.resume=true"
QUICK = "verify.reference=none"


def row(args="", resuming="", more="", steps=7):
    return f'model.args="{args}" model.resume_args="{args} resume {resuming}" steps={steps} {more}'


def judged(project, rows):
    return {name: (case, finding(case, "resume")) for name, case in project.matrix(rows, *SCRIPT, QUICK).items()}


@pytest.mark.slow
def test_a_repeated_epoch_fails_and_an_unrestored_random_state_does_not(with_scripts):
    found = judged(with_scripts(), {"right": row("mixup"), "wrong": row(resuming="repeats_epoch")})
    case, right = found["right"]
    assert case["status"] == "pass", explained(case)
    assert "before step 3, its next save, before step 6, is the unbroken run's" in right["message"]
    assert [note for note in case["notes"] if "resumed" in note] == [
        "The resumed script does not restore its random state, nor its place in the data."
    ]
    _, wrong = found["wrong"]
    assert (wrong["status"], wrong["step"], wrong["rank"]) == ("fail", 6, 0)
    assert "epoch in saves/last.pdparams = 0, where the unbroken run saved 1" in wrong["message"]


RIGHT = {
    "no loader": (row("no_loader mixup looks"), "its next save"),
    "saves within an epoch, and begins that again": (row("by_steps"), "its next save"),
    "skips to where it was": (row("by_steps skips"), "its next save"),
    "counts in another file": (row("json numbered"), "its next save"),
    "saves only in the miniature": (row("long_epochs", more="verify.epochs=3"), "of the miniature, its next save"),
    "saves once": (row("saves_once"), "it holds the same weights"),
    "saves as its steps run out": (row(more="verify.epochs=0", steps=3), "it holds the same weights"),
    "is not told to save again": (
        'steps=7 model.args=plain model.resume_args="resume never_saves"',
        "it holds the same weights",
    ),
    "one rank": (row(more="verify.resume_world_size=1"), "on 1 rank"),
    "three ranks": (row(more="verify.resume_world_size=3"), "on 3 ranks"),
}
WRONG = {
    "optimizer": (row(resuming="forgets_optimizer"), 3, "moment1"),
    "optimizer at the last step": (row(resuming="forgets_optimizer", steps=3), 3, "moment1"),
    "weights": (row(resuming="forgets_weights"), 6, "the weight"),
    "average": (row(resuming="wipes_average"), 6, "saved tensor of average."),
    "saved counter": (
        row(resuming="forgets_step"),
        6,
        "step in saves/last.pdparams = 3, where the unbroken run saved 6",
    ),
    "unsaved counter": (row(resuming="forgets_warmup"), 4, "the weight"),
    "epoch in another file": (row("json", "repeats_epoch"), 6, "epoch in saves/progress.json = 0"),
    "epoch in the miniature": (row("long_epochs", "repeats_epoch", "verify.epochs=3"), 4, "of the miniature, its next"),
    "epoch after the only save": (row("long_epochs", "repeats_epoch", "verify.epochs=3", 26), 4, "of the miniature"),
    "stops saving": (row(resuming="never_saves"), 6, "does not save before step 6"),
    "optimizer on one rank": (row("", "forgets_optimizer", "verify.resume_world_size=1"), 3, "moment1"),
    "epoch on one rank": (row("", "repeats_epoch", "verify.resume_world_size=1"), 6, "epoch in saves/last.pdparams"),
}
UNTRIED = {"unsaved": (row("never_saves"), "saved no checkpoint"), "untold": ("model.args=plain", "model.resume_args")}


@pytest.fixture(scope="module")
def swept(with_scripts):
    return judged(with_scripts(), {name: each[0] for name, each in (RIGHT | WRONG | UNTRIED).items()})


@pytest.mark.long
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_script_passes_with_its_tensors_compared(swept, name):
    case, found = swept[name]
    assert case["status"] == found["status"] == "pass", explained(case)
    assert RIGHT[name][1] in found["message"]
    assert not any("only the counters" in note for note in case["notes"])


@pytest.mark.long
@pytest.mark.parametrize("name", WRONG)
def test_what_is_lost_is_named(swept, name):
    (_, found), (_, step, said) = swept[name], WRONG[name]
    assert (found["status"], found["step"]) == ("fail", step), found
    assert said in found["message"]


@pytest.mark.long
@pytest.mark.parametrize("name", UNTRIED)
def test_a_resume_that_cannot_be_tried_is_not_a_pass(swept, name):
    case, _ = swept[name]
    assert case["status"] == "error"
    assert UNTRIED[name][1] in case["reason"]
