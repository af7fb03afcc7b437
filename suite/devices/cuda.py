"""All that is CUDA's alone. The virtual device runs the rest of the accelerator path, but not these lines."""

from __future__ import annotations

import os

import paddle


def models() -> tuple[str, ...]:
    """Of the GPUs that Paddle sees."""
    count = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
    return tuple(paddle.device.cuda.get_device_name(number) for number in range(count))


def make_exact() -> None:
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # read by cuBLAS and cuDNN themselves, so it holds for any Paddle
    paddle.set_flags({"FLAGS_cudnn_deterministic": True, "FLAGS_embedding_deterministic": 1})
