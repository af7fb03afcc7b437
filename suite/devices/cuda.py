"""What is particular to CUDA. The virtual device has its flags too, and under a switch the ways of cuDNN."""

from __future__ import annotations

import contextlib
import functools
import os
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.base import core, framework

from suite.devices import switches
from suite.patches import Patches

FLAGS = {
    "FLAGS_conv_workspace_size_limit": 512,
    "FLAGS_cudnn_batchnorm_spatial_persistent": False,
    "FLAGS_cudnn_deterministic": False,
    "FLAGS_cudnn_exhaustive_search": False,
    "FLAGS_embedding_deterministic": 0,
    "FLAGS_flash_attn_version": 2,
}
"""Scripts set them, Paddle reads them on its way to attention, and only a CUDA build has them."""
EXACT = {"FLAGS_cudnn_deterministic": True, "FLAGS_cudnn_exhaustive_search": False, "FLAGS_embedding_deterministic": 1}
"""A convolution refuses to run if both of the first two are on."""
TRUE = "1", "t", "true", "y", "yes", "on"


def models() -> tuple[str, ...]:
    """Of the GPUs that Paddle sees."""
    count = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
    return tuple(paddle.device.cuda.get_device_name(number) for number in range(count))


@functools.cache
def _is_public(table: Any, name: str) -> bool:
    """Each convolution asks, and Paddle is slow to answer."""
    return bool(table.is_public(name))


@dataclass(eq=False)
class _FlagTable:
    """Stands before Paddle's own, and answers for some flags itself."""

    table: Any
    own: dict[str, Any]
    fixed: bool

    def __getattr__(self, name: str) -> Any:
        return getattr(self.table, name)

    def is_public(self, name: str) -> bool:
        return name in self.own or _is_public(self.table, name)

    def update_linked_vars(self, name: str, text: str) -> None:
        if f"FLAGS_{name}" not in self.own:
            self.table.update_linked_vars(name, text)

    def __contains__(self, name: str) -> bool:
        return name in self.own or name in self.table

    def __getitem__(self, name: str) -> Any:
        return (self.own if name in self.own else self.table)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if not (self.fixed and name in self.own):
            (self.own if name in self.own else self.table)[name] = value


def read_flags(texts: dict[str, str]) -> None:
    """From environment variables, as an import of Paddle does. One that cannot be read keeps its value."""
    table = framework._global_flags()
    for name in filter(table.is_public, texts):
        kind, text = type(table[name]), texts[name]
        with contextlib.suppress(ValueError):
            paddle.set_flags({name: text.lower() in TRUE if kind is bool else kind(text)})


def supply_flags(patches: Patches) -> None:
    table = framework._global_flags()
    if absent := {name: value for name, value in FLAGS.items() if not table.is_public(name)}:
        patches.set(framework, "_global_flags_", _FlagTable(table, absent, fixed=False))
        read_flags({name: os.environ[name] for name in absent if name in os.environ})


def make_exact(patches: Patches) -> None:
    """For good, whatever a script sets later."""
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # read by cuBLAS and cuDNN themselves, so it holds for any Paddle
    paddle.set_flags(EXACT)
    patches.set(framework, "_global_flags_", _FlagTable(framework._global_flags(), EXACT, fixed=True))


def rnn_seed(place: Any) -> int | None:
    """Draw the seed that cuDNN's dropout would be given next. None for a place whose RNN is not cuDNN's."""
    if place.is_gpu_place():
        generator = core.default_cuda_generator(place.gpu_device_id())
    elif place.is_custom_place() and switches.is_on("cudnn"):
        generator = core.default_custom_device_generator(framework._current_expected_place())
    else:
        return None
    return (generator.random() + 2**31) % 2**32 - 2**31
