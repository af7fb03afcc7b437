"""Healthy cases that the gate must pass, and the smallest gradient error that it catches."""

from __future__ import annotations

import argparse
import random
from collections import Counter
from itertools import combinations

from benchmarks import common
from suite.devices import switches
from suite.trace.formats import HALF
from tests.gate.test_upgrades import OTHER_ROUNDING
from tests.support import Project, explained, finding

CASES = 300
SMALL = ["mnist_cnn", "mnist_relu_cnn", "simple_net", "pipeline_mlp", "conv_bn", "tiny_gpt"]
CUT = ["simple_net", "pipeline_mlp", "tiny_gpt"]
FOUR = " world_size=4 strategy=hybrid "
ON_FOUR = "world_size=4 strategy.dp=2", "world_size=4 strategy.pp=2"
EAGER = [
    (["strategy=single"], SMALL),
    *[([f"strategy=data_parallel world_size={ranks}" for ranks in (1, 2, 3, 4)], SMALL)] * 3,
    ([f"strategy=sync_batch_norm world_size={ranks}" for ranks in (2, 3, 4)], ["conv_bn"]),
    ([f"strategy=sharding world_size={ranks}" for ranks in (2, 3, 4)], SMALL),
    (["strategy=tensor_parallel", "strategy=tensor_parallel world_size=4", "strategy=pipeline"], CUT),
    ([f"{FOUR}strategy.{a}=2 strategy.{b}=2" for a, b in combinations(("dp", "sharding", "mp", "pp"), 2)], CUT),
    ([f"strategy=sequence_parallel {each}" for each in ("world_size=2", *ON_FOUR)], ["tiny_gpt"]),
    ([f"strategy=expert_parallel {each}" for each in ("world_size=2", ON_FOUR[0])], ["tiny_moe"]),
]
CPU_ONLY = [
    ([f"strategy=static_fleet world_size={ranks}" for ranks in (1, 2, 3, 4)], SMALL),
    ([f"strategy=fp16_allreduce world_size={ranks}" for ranks in (2, 4)], ["mnist_relu_cnn", "simple_net"]),
    (["strategy=auto_pipeline"], SMALL[:5]),
    ([f"strategy=semi_auto strategy.{axis}=2" for axis in ("dp", "mp")], CUT),
]
STAGES = [
    ([f"strategy=sharding strategy.stage={stage} world_size={ranks}" for ranks in (2, 3, 4)], SMALL) for stage in (2, 3)
]
PRECISIONS = ["precision=fp32", *(f"precision={p} amp_level={level}" for p in HALF for level in ("O1", "O2"))]
ERRORS = {"fp32": (1e-4, 2e-5, 1.2e-5, 8e-6), "fp16": (1e-2, 5e-3, 4.5e-3, 3.5e-3), "bf16": (5e-2, 3.5e-2, 2.5e-2)}


def healthy(number: int, seed: int) -> str:
    """Every other case is on the virtual device."""
    rng, virtual = random.Random(f"{seed} {number}"), number % 2
    strategies, models = rng.choice(EAGER + (STAGES if virtual else CPU_ONLY))
    if number % 101 == 98:
        strategies, models = ["strategy=data_parallel steps=3"], ["resnet50"]
    device = f"device=virtual {rng.choice(PRECISIONS)}" if virtual else "device=cpu"
    optimizer = rng.choice(["adam", "adamw", "momentum", "sgd"])
    trained = f"model={rng.choice(models)} optimizer={optimizer} {rng.choice(strategies)}"
    return f"seed={rng.randrange(2**32)} {trained} {device}"


def false_alarms(project: Project, count: int, seed: int, like_gpu: str) -> None:
    print(f"--seed {seed} --like-gpu '{like_gpu}'", flush=True)
    project.environment[switches.VARIABLE] = like_gpu
    cases = project.matrix([healthy(number, seed) for number in range(count)], "timeout=900")
    print(dict(Counter(f"{case['device']} {case['status']}" for case in cases.values())))
    for row, case in cases.items():
        if case["status"] != "pass":
            print(row, case["status"], explained(case))


def detection_floor(project: Project) -> None:
    rows = [
        f"precision={precision} amp_level={level} device={device} fault.factor={1 + error}"
        for precision, errors in ERRORS.items()
        for level, device in ([("O1", "virtual"), ("O2", "virtual")] if precision in HALF else [("O1", "cpu")])
        for error in errors
    ]
    for row, case in project.matrix(rows, "fault=scaled_gradient", "steps=2", "timeout=900").items():
        print(row, "caught" if finding(case, "gradients")["status"] == "fail" else "missed")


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="detection_floor, false_alarms or rounding; by default all")
    parser.add_argument("--cases", type=int, default=CASES, help="how many healthy cases to draw")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the draw; by default a fresh one")
    parser.add_argument("--like-gpu", nargs="?", const="all", default="", help="the virtual device's switches, or all")
    given = parser.parse_args()
    parts = {
        "detection_floor": detection_floor,
        "false_alarms": lambda project: false_alarms(project, given.cases, given.seed, given.like_gpu),
        "rounding": rounding,
    }
    if unknown := set(given.parts) - set(parts):
        parser.error(f"{min(unknown)} is not one of {', '.join(parts)}")
    with common.folder() as path:
        for name in given.parts or parts:
            parts[name](Project(path / "work"))
