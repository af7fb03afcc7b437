"""What sets one kind of device apart from another, as far as that can be said without Paddle."""

from __future__ import annotations

import os

VIRTUAL = "virtual"
LOAD_VIRTUAL = "SUITE_VIRTUAL_DEVICE"
"""Set for a fork server that must load the virtual device with Paddle."""
BACKENDS = {"cpu": "gloo", "gpu": "nccl", "xpu": "bkcl"}
"""Every other name is that of a custom device, which a plug-in provides."""
NAMES = "auto", *BACKENDS, VIRTUAL


def is_custom(device: str) -> bool:
    return device not in BACKENDS


def backend(device: str) -> str:
    return BACKENDS.get(device, "xccl")


def variables(device: str) -> dict[str, str]:
    """What tells Paddle the kind of device that a process has, and how ranks reach each other there."""
    custom = {"PADDLE_XCCL_BACKEND": device} if is_custom(device) else {}
    return {"PADDLE_DISTRI_BACKEND": backend(device)} | custom


def virtual_machine() -> dict[str, str]:
    """What gives this command's processes virtual cards that no other command's share."""
    return {"VIRTUAL_MACHINE": os.environ.get("VIRTUAL_MACHINE") or str(os.getpid())}


def selection(device: str, number: int) -> dict[str, str]:
    """What gives a process one of the devices that it sees, as Paddle's launcher does for a rank."""
    return {f"FLAGS_selected_{device}s": str(number)}
