"""Mixed precision, and sharding's later stages, on the virtual device."""

import json

import pytest

from tests.support import explained, finding

FROZEN = """
from suite.models.simple_net import SimpleNet


class Frozen(SimpleNet):
    def network(self):
        network = super().network()
        network.fc2.weight.trainable = False
        return network
"""
GPT, STAGE_3, RESUMED = "model=tiny_gpt", "strategy=sharding strategy.stage=3", "verify.resume=true"
COMMON = "device=virtual", "steps=4", "timing.enabled=false"
OVERFLOWING = {
    "data parallel": f"{GPT} precision=fp16 loss_factor=8 {RESUMED}",
    "stage 3": f"{GPT} {STAGE_3} precision=fp16 amp_level=O2 loss_factor=2 {RESUMED}",
    "pipeline": f"{GPT} strategy=pipeline precision=fp16 amp_level=O2 loss_factor=4 {RESUMED}",
}
HEALTHY = {
    "batch norm in stage 3": f"model=conv_bn {STAGE_3} precision=bf16 amp_level=O2 {RESUMED}",
    "a frozen weight in stage 3": f"model=frozen {STAGE_3} {RESUMED}",
    "unequal shards": "model=conv_bn strategy=sync_batch_norm world_size=3 precision=fp16",
    "kinks": "model=simple_net strategy=tensor_parallel precision=bf16",
}
KINKS = "model=simple_net strategy=tensor_parallel precision=bf16 fault=scaled_gradient fault.tensor=fc1.weight"
FAULTY = {
    "fp16": "precision=fp16 fault=scaled_gradient fault.factor=1.005",
    "bf16": "precision=bf16 amp_level=O2 fault=scaled_gradient fault.factor=1.035",
    "among kinks": f"{KINKS} fault.factor=1.02",
}


@pytest.fixture(scope="module")
def swept(new_project):
    project = new_project()
    project.write("mine.py", FROZEN)
    project.write("suite_conf/model/frozen.yaml", "{_target_: mine.Frozen, width: 16}")
    return project, project.matrix(OVERFLOWING | HEALTHY | FAULTY, *COMMON)


@pytest.fixture(scope="module")
def cases(swept):
    return swept[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", OVERFLOWING | HEALTHY)
def test_correct_training_passes(cases, name):
    case = cases[name]
    assert case["status"] == finding(case, "gradients")["status"] == "pass", explained(case)
    assert name in HEALTHY or "for an overflow" in finding(case, "finite")["message"]
    if RESUMED in (OVERFLOWING | HEALTHY)[name]:
        assert finding(case, "resume")["status"] == "pass"


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTY)
def test_a_small_error_in_one_gradient_is_caught(cases, name):
    first = cases[name]["findings"][0]
    assert (first["status"], first["check"], first["step"]) == ("fail", "gradients", 1), explained(cases[name])


@pytest.mark.slow
def test_the_perturbed_run_skips_the_step_that_the_run_skips(swept):
    record = json.loads(min(swept[0].path.glob("outputs/*/**/record.json")).read_text())
    assert record["ranks"][0]["steps"][0]["overflow"]
    assert len(record["trace"]["loss_envelope"]) == 4
    assert max(record["trace"]["loss_envelope"]) < 2e-3


INTO_PADDLE = """
def unscale(self, optimizer, original=paddle.amp.AmpScaler._unscale):
    original(self, optimizer)
    if optimizer._accumulators:
        self._found_inf = paddle.ones([1], "bool")

paddle.amp.AmpScaler._unscale = unscale
"""


@pytest.mark.long
def test_an_overflow_that_every_rank_imagines_is_a_lost_update(project):
    project.patch_paddle(INTO_PADDLE)
    first = project.suite("run", "precision=fp16", "loss_factor=0.01", *COMMON).case["findings"][0]
    assert (first["status"], first["check"], first["step"]) == ("fail", "update", 1)
    assert "skipped for an overflow" in first["message"]


@pytest.mark.long
def test_the_accelerator_matrix_passes(project):
    done = project.suite("run", "matrix=accelerator", "device=virtual", "steps=3")
    assert done.status == 0, done
    assert {case["status"] for case in done.cases} == {"pass"}


@pytest.mark.long
def test_every_small_model_passes_under_every_strategy(project):
    strategies = [f"sharding strategy.stage={stage}" for stage in (1, 2, 3)]
    strategies += ["single", "data_parallel", "pipeline", "tensor_parallel", "sync_batch_norm"]
    formats = [f"precision={precision} amp_level={level}" for precision in ("fp16", "bf16") for level in ("O1", "O2")]
    models = "mnist_cnn", "mnist_relu_cnn", "simple_net", "pipeline_mlp", "conv_bn", "tiny_gpt"
    rows = [
        f"model={model} strategy={strategy} {formats[(first + second) % 4]}"
        for first, model in enumerate(models)
        for second, strategy in enumerate(strategies)
        if strategy != ("tensor_parallel" if model == "conv_bn" else "sync_batch_norm")
    ]
    for row, case in project.matrix(rows, *COMMON, RESUMED).items():
        assert case["status"] == finding(case, "resume")["status"] == "pass", (row, explained(case))


@pytest.mark.long
def test_a_gradient_2_per_cent_too_large_is_told_from_rounding_in_resnet50(project):
    rows = ["seed=0", "fault=scaled_gradient fault.factor=1.02 fault.tensor=layer2.0.conv1.weight"]
    common = "model=resnet50", "strategy=sync_batch_norm", "device=cpu", "steps=2", "timeout=900"
    right, wrong = project.matrix(rows, *common, "timing.enabled=false").values()
    assert right["status"] == finding(right, "gradients")["status"] == "pass", explained(right)
    assert (wrong["status"], wrong["findings"][0]["tensor"]) == ("fail", "layer2.0.conv1.weight")
