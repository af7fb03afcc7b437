"""Settles which device a case runs on, and tries an accelerator before any case trusts it."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field, replace

from suite.devices.kinds import NAMES, VIRTUAL
from suite.errors import CannotJudgeError, UsageError, suggestion
from suite.runtime.launch import interrupt
from suite.runtime.launch.launch import Launch
from suite.runtime.launch.servers import Server, Servers
from suite.runtime.launch.worker import Worker
from suite.schema.case import Case
from suite.schema.messages import Assumed, Task, Tried
from suite.schema.record import Build

ATTEMPTS = 3
TRIAL_SECONDS = 120
REMEDIES = {
    "cpu": "Check that no firewall blocks loopback ports, and that the Paddle build is one for this machine.",
    "gpu": "Check that the driver, CUDA, cuDNN and NCCL are those that this Paddle was built for, and that it has code "
    "for these GPUs. The GPU build on PyPI needs CUDA 11.8, cuDNN 8 and NCCL, and brings none of them.",
    VIRTUAL: "Name another Paddle with python=, or use device=cpu.",
}
_tried: weakref.WeakKeyDictionary[Server, set[tuple[str, ...]]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class DeviceReport:
    """An answer is `right` only if it was so on every rank."""

    collectives: dict[str, dict[str, str]] = field(default_factory=dict)
    """By name and dtype: `right`, `wrong` or `missing`."""
    conformance: dict[str, str] = field(default_factory=dict)
    """Of the virtual device, by what was proved: `right`, or what went wrong."""
    assumptions: list[Assumed] = field(default_factory=list)
    """Listed, and not tried."""

    def hear(self, worker: Worker, tried: Tried | Assumed) -> None:
        if isinstance(tried, Assumed):
            self.assumptions.extend([tried] * (worker.rank == 0))
            return
        answers = self.collectives.setdefault(tried.name, {}) if tried.dtype else self.conformance
        if answers.get(tried.dtype or tried.name, "right") == "right":
            answers[tried.dtype or tried.name] = tried.answer


def settled(case: Case, build: Build) -> Case:
    """`auto` is a GPU if there are enough, and else the CPU."""
    needed = case.most_ranks_per_node
    if case.device == "auto":
        case = replace(case, device="gpu" if len(build.gpus) >= needed else "cpu")
    if case.device == "cpu":
        # CPU ranks fork, which they cannot from a server that has touched an accelerator.
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if build.gpus else {}
        hidden |= {"CUSTOM_DEVICE_ROOT": "", "XPU_VISIBLE_DEVICES": ""} if build.accelerators else {}
        return replace(case, environment=case.environment | hidden, verify=replace(case.verify, device="shared"))
    known = list(dict.fromkeys([*NAMES, *build.accelerators]))
    if case.device not in known:
        seen = ", ".join(known)
        raise UsageError(f"device={case.device} is not one of {seen}.{suggestion(case.device, known)}")
    if case.device == VIRTUAL and case.launcher.nodes:
        raise UsageError("device=virtual joins the ranks of one machine. Leave out launcher.nodes, or use device=cpu.")
    if (found := len(build.devices(case.device))) < needed:
        check = "Check CUDA_VISIBLE_DEVICES and that Paddle is a GPU build" if case.device == "gpu" else ""
        check = check or ("Use fewer ranks" if found else "Check that Paddle is a build for that device")
        raise UsageError(
            f"device={case.device} needs {needed} {'GPUs' if case.device == 'gpu' else 'devices'}, "
            f"and Paddle {build.paddle} sees {found}. {check}, or use device=cpu."
        )
    if case.verify.device == "own" and found == needed:
        raise UsageError(
            f"verify.device=own needs a device beyond the ranks' {needed}, and Paddle {build.paddle} sees no other. "
            "Use fewer ranks, or verify.device=cpu."
        )
    return case


def fallback(asked: Case, build: Build) -> str:
    """What to say where `auto` passes over GPUs."""
    needed, found = asked.most_ranks_per_node, len(build.gpus)
    if asked.device != "auto" or not 0 < found < needed:
        return ""
    return (
        f"device=auto ran on the CPU, since the case needs {needed} GPUs and Paddle sees {found}. "
        "Use fewer ranks to test a GPU, or device=gpu to make this an error."
    )


def trial(case: Case, servers: Servers) -> DeviceReport:
    """On two ranks, or on one for each node."""
    nodes = servers.nodes(case)
    devices = nodes[0].build.devices(case.device)[: 2 if case.nodes == 1 else 1]
    size = 2 if case.device == "cpu" and case.nodes == 1 else case.nodes * (len(devices) or 1)
    launcher = replace(case.launcher, name="auto")
    task = Task(replace(case, world_size=size, launcher=launcher, timeout=TRIAL_SECONDS), mode="trial")
    for _ in range(ATTEMPTS):
        report = DeviceReport()
        with Launch(nodes, task, ["rank"], report.hear, devices) as launch:
            launch.run()
        if not launch.port_was_taken:
            break
    interrupt.check()
    if launch.failure:
        remedy = REMEDIES.get(case.device, "Check its driver and libraries, and that they match this Paddle.")
        raise CannotJudgeError(
            f"device={case.device} does not work here. In a trial of a convolution and a collective, "
            f"{launch.failure.message.rstrip('.')}. {remedy}"
        )
    return report


def require_conformance(report: DeviceReport) -> None:
    for name, answer in report.conformance.items():
        if answer != "right":
            raise CannotJudgeError(
                f"With this Paddle, the virtual device fails its test of {name}: {answer}. {REMEDIES[VIRTUAL]}"
            )


def try_once(case: Case, servers: Servers) -> None:
    """So that a broken installation is never taken for a regression."""
    tried, setup = _tried.setdefault(servers.local(case), set()), (case.device, *case.launcher.nodes)
    if case.device != "cpu" and setup not in tried:
        require_conformance(trial(case, servers))
        tried.add(setup)
