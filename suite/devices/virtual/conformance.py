"""Proves a build of the device once: its kernels against the CPU's, and its collectives against NumPy."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

import paddle
import paddle.distributed as dist

from suite.devices.virtual import collective_proofs, kernel_proofs


def answers() -> dict[str, str]:
    """By what is proved: `right`, or what went wrong. Every rank of the default group must call this."""
    kept = Path(os.environ["CUSTOM_DEVICE_ROOT"]) / "proved.json"
    proofs = kernel_proofs.PROOFS | collective_proofs.PROOFS
    if _on_every_rank(kept.exists() and json.loads(kept.read_text()) == list(proofs)):
        return dict.fromkeys(proofs, "right")
    found = {}
    for name, proof in proofs.items():
        try:
            proof()
            found[name] = "right"
        except AssertionError as error:
            found[name] = " ".join(str(error).split())[:300]
    if _on_every_rank(set(found.values()) == {"right"}) and dist.get_rank() == 0:
        partial = kept.with_suffix(f".{os.getpid()}")
        with contextlib.suppress(OSError):  # a cache that is read-only only costs proving it again
            partial.write_text(json.dumps(list(proofs)))
            partial.replace(kept)
    return found


def _on_every_rank(holds: bool) -> bool:
    everywhere = paddle.to_tensor([int(holds)])
    dist.all_reduce(everywhere, dist.ReduceOp.MIN)
    return bool(everywhere.item())
