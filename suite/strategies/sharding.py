"""Data parallelism in which each rank owns a share of the optimizer's state, or of more."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

from suite.errors import UnsupportedError
from suite.record import Place, Promise
from suite.strategies.fleet_eager import FleetEager
from suite.training import layers
from suite.training.loop import Loop
from suite.training.tensors import Array, Key, Named, Tensors, is_counter

LEVELS = {2: "os_g", 3: "p_g_os"}


@dataclass
class Sharding(FleetEager):
    stage: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stage not in (1, *LEVELS):
            raise ValueError("stage must be 1, 2 or 3")

    def promise(self) -> Promise:
        weights = [p for p in self.problem.seeded()[0].parameters() if not p.stop_gradient]
        if not 1 < self.case.world_size <= len(weights):
            raise UnsupportedError(f"Sharding needs from 2 ranks to as many as the model's {len(weights)} weights.")
        if self.stage > 1 and self.case.device != "gpu":
            raise UnsupportedError(f"Stage {self.stage} needs group_sharded_parallel, which refuses the CPU.")
        if self.stage > 1 and self.case.precision == "fp64":
            raise UnsupportedError("group_sharded_parallel keeps its buffers in float32 or narrower.")
        if self.stage == 3 and self.case.verify.resume:
            raise UnsupportedError("A stage 3 model must be loaded before it is wrapped, which `resume` does not do.")
        return replace(super().promise(), shims=("gloo_groups",))

    def distribute(self, loop: Loop) -> None:
        self.place = Place(dp=dist.get_rank())
        self.start_apart(self.place.dp)
        self._shapes = {name: parameter.shape for name, parameter in self.named.items()}
        if self.stage == 1:
            strategy = fleet.DistributedStrategy()
            strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": self.case.world_size}
            self.join(strategy)
            self.hand_over(self.network)
        else:
            dist.init_parallel_env()
            # By default, stage 3 slices only weights larger than any of a small model's.
            self.model, self.optimizer, self.scaler = dist.sharding.group_sharded_parallel(
                self.network, self.inner, LEVELS[self.stage], self.scaler, segment_size=0
            )

    def reduced(self) -> Named:
        if self.stage == 3:
            held = self._held()
            return {name: self._whole(name, each.grad) for name, each in held.items() if each.grad is not None}
        owners = (self.optimizer._inner_opt if self.stage == 1 else self.optimizer)._param2rank
        return layers.gradients({name: p for name, p in self.named.items() if owners.get(p.name) == self.place.dp})

    def tensors(self) -> Tensors:
        if self.stage < 3:
            return super().tensors()
        held = self._held()
        own = {Key(layers.kind(self.named[name]), name): each for name, each in held.items()}
        own |= layers.accumulators(self.inner, held)
        whole = {key: self._whole(key.name, each) for key, each in own.items() if not is_counter(key, each.size)}
        return {key: each.numpy() for key, each in own.items() if key not in whole} | whole

    def _held(self) -> dict[str, Any]:
        """Stage 3 empties a weight between steps, and updates a flat, padded slice of it."""
        return {name: getattr(parameter, "fw_storage", parameter) for name, parameter in self.named.items()}

    def _whole(self, name: str, tensor: paddle.Tensor) -> Array:
        if not hasattr(self.named[name], "fw_storage"):
            return tensor.numpy()
        slices: list[paddle.Tensor] = []
        dist.all_gather(slices, tensor.detach())
        return paddle.concat(slices).numpy()[: math.prod(self._shapes[name])].reshape(self._shapes[name])
