"""What this interpreter's Paddle is, and which devices it sees."""

from __future__ import annotations

import os
import platform
from collections import Counter
from pathlib import Path

import paddle

from suite.devices import cuda
from suite.schema.record import Build

PADDLE_2 = paddle.__version__.startswith("2.")


def build() -> Build:
    models = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    processor = models[0].partition(":")[2].strip() if models else platform.machine()
    version = paddle.__version__ if paddle.__version__ != "0.0.0" else f"develop+{paddle.version.commit[:10]}"
    counts = Counter(name.partition(":")[0] for name in paddle.device.get_available_custom_device() or ())
    if paddle.is_compiled_with_xpu():
        counts["xpu"] = paddle.base.core.get_xpu_device_count()
    gpus, others = cuda.models(), {kind: _labels(kind, count) for kind, count in counts.items()}
    cores = len(os.sched_getaffinity(0))
    return Build(version, platform.python_version(), processor, cores, gpus, _labels("cuda", len(gpus)), others)


def _labels(kind: str, count: int) -> tuple[str, ...]:
    """What Paddle's launcher calls each device."""
    listed = os.environ.get(f"{kind.upper()}_VISIBLE_DEVICES", "all")
    labels = map(str, range(count)) if listed == "all" else filter(None, map(str.strip, listed.split(",")))
    return tuple(labels)[:count]
