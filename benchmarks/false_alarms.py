"""Healthy cases that the gate must pass, and the smallest gradient error that it catches."""

from __future__ import annotations

import random
import sys
from collections import Counter

from benchmarks import common
from tests.gate.test_upgrades import OTHER_ROUNDING
from tests.support import Project, explained, finding

CASES = 300
SMALL = ["mnist_cnn", "mnist_relu_cnn", "simple_net", "pipeline_mlp", "conv_bn", "tiny_gpt"]
CUT = ["simple_net", "pipeline_mlp", "tiny_gpt"]
FOUR = " world_size=4 strategy=hybrid "
CHOICES = [
    (["strategy=single"], SMALL),
    *[([f"strategy=data_parallel world_size={ranks}" for ranks in (1, 2, 3, 4)], SMALL)] * 3,
    ([f"strategy=static_fleet world_size={ranks}" for ranks in (1, 2, 3, 4)], SMALL),
    ([f"strategy=fp16_allreduce world_size={ranks}" for ranks in (2, 4)], ["mnist_relu_cnn", "simple_net"]),
    ([f"strategy=sync_batch_norm world_size={ranks}" for ranks in (2, 3, 4)], ["conv_bn"]),
    (["strategy=auto_pipeline"], SMALL[:5]),
    ([f"strategy=sharding world_size={ranks}" for ranks in (2, 3, 4)], SMALL),
    (["strategy=tensor_parallel", "strategy=tensor_parallel world_size=4", "strategy=pipeline"], CUT),
    ([f"{FOUR}strategy.{a}=2 strategy.{b}=2" for a, b in (("dp", "mp"), ("dp", "pp"), ("mp", "pp"))], CUT),
]


def healthy(seed: int) -> str:
    rng = random.Random(seed)
    strategies, models = rng.choice(CHOICES)
    if seed % 100 == 99:
        strategies, models = ["strategy=data_parallel steps=3"], ["resnet50"]
    optimizer = rng.choice(["adam", "adamw", "momentum", "sgd"])
    return f"seed={seed} model={rng.choice(models)} optimizer={optimizer} {rng.choice(strategies)}"


def false_alarms(project: Project) -> None:
    cases = project.matrix([healthy(seed) for seed in range(CASES)], "device=cpu", "timeout=900")
    print(dict(Counter(case["status"] for case in cases.values())))
    for row, case in cases.items():
        if case["status"] != "pass":
            print(row, case["status"], explained(case))


def detection_floor(project: Project) -> None:
    rows = [f"fault.factor={1 + error}" for error in (1e-4, 3e-5, 2e-5, 1.2e-5, 8e-6)]
    for row, case in project.matrix(rows, "device=cpu", "fault=scaled_gradient", "steps=2", "timeout=900").items():
        print(row, "caught" if case["status"] == "fail" else "missed")


def rounding(project: Project) -> None:
    """A stand-in for a library upgrade that moves only rounding."""
    cases = "seed=range(10)", f"model={','.join(SMALL)}"
    sweep = "run", "-m", *cases, "device=cpu", "timing.enabled=false", "timeout=900"
    assert project.suite(*sweep, "baseline.missing=record").status == 0
    project.patch_paddle(OTHER_ROUNDING)
    answers = [(case["model"], finding(case, "drift")) for case in project.suite(*sweep).cases]
    print(dict(Counter(answer["message"].split()[0] for _, answer in answers)))
    print(*(f"{model}: {answer}" for model, answer in answers if answer["status"] != "pass"), sep="\n")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (detection_floor, false_alarms, rounding)}
    with common.folder() as path:
        for name in sys.argv[1:] or parts:
            parts[name](Project(path / "work"))
