"""Paddle's launcher, with its master kept to the address that `--host` names."""

from __future__ import annotations

import sys

from suite.runtime.worker import listening


def main() -> None:
    del sys.argv[1]
    listening.guard().host = sys.argv[sys.argv.index("--host") + 1]
    listening.guard().enter_libraries()
    from paddle.distributed import launch

    launch()
