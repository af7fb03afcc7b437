import struct

import numpy as np
import pytest

from tests.support import explained, finding

HEALTHY = {
    "eager": "model.file=dist_tagger.py verify.resume=true",
    "eager alone": "model.file=dist_tagger.py strategy=single",
    "counting": "model.file=dist_counting.py",
    "norm": "model.file=dist_norm.py data.root=digits",
    "static": "model.file=dist_digits.py verify.resume=true",
    "static alone": "model.file=dist_digits.py strategy=single",
}
FORMS = "Undistributed", "Merging", "MergingThroughFleet", "Connecting"
BROKEN = {"bypass": "model.file=dist_bypass.py", "unconnected": "model.file=dist_unconnected.py"}


def write_digits(folder):
    """The test split's labels run backwards, so that a log tells the two apart."""
    folder.mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(10, 28, 28), dtype=np.uint8).tobytes()
    for split, labels in ("train", range(10)), ("t10k", range(9, -1, -1)):
        (folder / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 10, 28, 28) + pixels)
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 10) + bytes(labels))


@pytest.fixture(scope="module")
def files(with_example):
    project = with_example("runner")
    write_digits(project.path / "digits")
    for name, source, old, new in (
        ("dist_bypass.py", "dist_norm.py", "(model(paddle", "(getattr(model, '_layers', model)(paddle"),
        ("dist_unconnected.py", "dist_digits.py", "_insert_comm_op(optimizer, loss)", "optimizer.minimize(loss)"),
    ):
        project.write(name, (project.path / source).read_text())
        project.edit(name, old, new)
    for form in FORMS:
        project.write(f"{form}.py", (project.path / "dist_forms.py").read_text().replace('"FORM"', f'"{form}"'))
    return project


@pytest.fixture(scope="module")
def cases(files):
    rows = HEALTHY | BROKEN | {"pipeline": "model.file=dist_digits.py strategy=pipeline"}
    return files.matrix(rows, "model=runner", "steps=4", "out=swept")


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_file_passes_the_anchored_checks(cases, name):
    assert cases[name]["status"] == "pass", cases[name]
    for check in "data", "loss", "gradients", "update":
        assert finding(cases[name], check)["status"] == "pass"


@pytest.mark.parametrize(
    ("name", "check"), [("eager", "resume"), ("static", "resume"), ("static", "inference"), ("norm", "buffers")]
)
def test_the_optional_checks_apply(cases, name, check):
    assert finding(cases[name], check)["status"] == "pass"


@pytest.mark.parametrize("name", BROKEN)
def test_gradients_that_are_not_exchanged_fail(cases, name):
    for check in "gradients", "replicas":
        assert finding(cases[name], check)["status"] == "fail"
        assert finding(cases[name], check)["step"] == 0


def test_mnist_comes_from_data_root_and_ranks_take_alternate_samples(files, cases):
    (logs,) = files.path.glob(f"swept/sweeps/*/{list(cases).index('norm'):03}/logs")
    assert "labels [9, 7, 5] pixels -1.0 to 1.0" in (logs / "rank0.log").read_text()
    assert "labels [8, 6, 4]" in (logs / "rank1.log").read_text()
    assert not any("synthetic" in note for note in cases["norm"]["notes"])


def test_synthetic_samples_and_shims_are_declared(cases):
    assert "paddle.dataset.mnist gave synthetic samples." in cases["static"]["notes"]
    assert "static_gloo" in cases["static"]["shims"]
    assert cases["norm"]["shims"] == ["sync_batch_norm"]


def test_a_strategy_that_would_be_ignored_is_unsupported(cases):
    assert cases["pipeline"]["status"] == "unsupported"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["model.file=dist_own_loop.py", "model.loop=run_traner"], "Did you mean run_trainer"),
        (["model.file=empty.py"], "never calls runtime_main"),
        (["model.file=dist_tagger.py", "world_size=5"], "of 4"),
    ],
)
def test_bad_input_is_refused(files, overrides, words):
    files.write("empty.py", "")
    done = files.suite("run", "model=runner", *overrides)
    assert done.status == 2
    assert words in done.stderr


@pytest.mark.slow
def test_float64_reaches_an_eager_file(files):
    cases = files.matrix({"wide": "model.file=dist_norm.py precision=fp64"}, "model=runner", "steps=3")
    assert cases["wide"]["status"] == "pass"
    assert finding(cases["wide"], "gradients")["limit"] < 1e-8


@pytest.fixture(scope="module")
def forms(files):
    files.write("bypass_in_loop.py", (files.path / "dist_own_loop.py").read_text())
    files.edit("bypass_in_loop.py", "self.run_one_loop(model,", "self.run_one_loop(network,")
    rows = {form: f"model.file={form}.py verify.resume={form == 'Merging'}" for form in FORMS}
    rows["loop left out"] = "model.file=bypass_in_loop.py"
    rows["loop"] = "model.file=dist_own_loop.py model.loop=run_trainer"
    rows["wrong loop"] = "model.file=bypass_in_loop.py model.loop=run_trainer"
    return files.matrix(rows, "model=runner", "steps=2", "device=cpu", "timing.enabled=false")


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_static_file_is_verified(forms, form):
    assert forms[form]["status"] == "pass", explained(forms[form])
    assert {finding(forms[form], check)["status"] for check in ("data", "gradients", "update", "inference")} == {"pass"}


@pytest.mark.slow
def test_a_files_own_loop_is_named_or_run(forms):
    assert finding(forms["loop left out"], "gradients")["status"] == "pass"
    assert "own loop was not run: run_trainer" in forms["loop left out"]["warnings"][0]
    assert forms["loop"]["status"] == "pass", explained(forms["loop"])
    assert finding(forms["wrong loop"], "reduction")["status"] == "fail"


@pytest.mark.long
def test_a_fault_in_paddles_merging_or_inserting_is_caught(files, new_project):
    project = new_project()
    for form in "Merging", "Undistributed":
        project.write(f"{form}.py", (files.path / f"{form}.py").read_text())
    project.patch_paddle(
        "merger = paddle.incubate.optimizer.GradientMergeOptimizer\n"
        "apply = merger.apply_gradients\n"
        "merger.apply_gradients = lambda self, pairs: (self._set_avg(False), apply(self, pairs))[1]\n"
        "paddle.distributed.fleet.meta_optimizers.RawProgramOptimizer._insert_allreduce_ops = lambda self: None"
    )
    cases = project.matrix(["model.file=Merging.py", "model.file=Undistributed.py"], "model=runner", "steps=2")
    merging, inserting = (finding(case, "gradients") for case in cases.values())
    assert "3.00 times the reference" in merging["message"]
    assert "left out of the reduction" in inserting["message"]
