"""Stands in for `test_dist_base`. The names and signatures are upstream's, because its files import them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from paddle.distributed import fleet

RUN_STEP = 5
DEFAULT_BATCH_SIZE = 2

entries: list[type] = []
"""The classes that were handed to `runtime_main`."""
start: Callable[[type], None] = entries.append
"""What `runtime_main` does with one."""


class TestDistRunnerBase:
    """A static file: `get_model(batch_size, single_device)` builds the default program."""

    lr = 0.001


class TestParallelDyGraphRunnerBase:
    """An eager file: `get_model()`, and `run_one_loop(model, optimizer, batch)`."""

    def _get_data(self, batch: list[Any], args: Any) -> list[Any]:
        return list(batch)[args.trainer_id :: args.trainers]


def runtime_main(test_class: type) -> None:
    start(test_class)


def _insert_comm_op(opt: Any, loss: Any, build_strategy: Any = None) -> None:
    """Minimise through the optimizer with which fleet inserts its broadcasts and all-reduces."""
    inserter(opt, loss, build_strategy).minimize(loss)


def inserter(opt: Any, loss: Any, build_strategy: Any = None) -> Any:
    strategy = fleet.DistributedStrategy()
    strategy.fuse_all_reduce_ops = False
    if build_strategy is not None:
        strategy.build_strategy = build_strategy
    made = fleet.meta_optimizers.RawProgramOptimizer(opt)
    made._set_basic_info(loss, fleet.PaddleCloudRoleMaker(is_collective=True), opt, strategy)
    return made


def eprint(*values: Any, **options: Any) -> None:
    print(*values, file=sys.stderr, **options)


# Upstream pickles these for its parent process. Here they go to the rank's log.
print_to_err = print_to_out = dump_output = eprint
