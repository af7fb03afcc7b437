"""Data parallelism in which each rank owns a share of the optimizer's state, of the gradients too, or of all."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3

from suite.capture import layers
from suite.errors import UnsupportedError
from suite.programs.strategies import switches
from suite.programs.strategies.eager import Checkpointed, Eager, start_apart
from suite.schema.record import Setup

CAN_RESUME = hasattr(GroupShardedStage3, "init_slice_param")


def kept_whole(network: nn.Layer) -> list[int]:
    """Batch norms, as Paddle's default size for slicing leaves them. Sliced, each rank's statistics would be mixed."""
    return [id(layer) for layer in network.sublayers() if isinstance(layer, nn.layer.norm._BatchNormBase)]


class Gathered(Checkpointed):
    """Whole weights are saved, and cut up again when they are loaded."""

    def save(self) -> bytes:
        self.model.get_all_parameters(with_freeze_param=True)
        return super().save()

    def load(self, checkpoint: bytes) -> None:
        self.model.init_slice_param()
        super().load(checkpoint)
        self.model.align_param_to_buffer_and_clear_slice_param()


LEVELS = {2: "os_g", 3: "p_g_os"}


@dataclass
class Sharding(Eager):
    stage: int = 1
    offload: bool | None = None
    fleet: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stage not in (1, *LEVELS):
            raise ValueError("stage must be 1, 2 or 3")
        if not isinstance(self.offload, bool | None):
            raise ValueError("offload must be true or false")

    def setup(self) -> Setup:
        self._fleet_strategy()
        if self.fleet and self.stage > 1:
            raise UnsupportedError(f"Stage {self.stage} does not go through fleet, so strategy.fleet would do nothing.")
        if self.offload and self.stage == 1:
            raise UnsupportedError("Only stages 2 and 3 can offload.")
        if self.offload and self.stage == 2 and not self.case.master_weights:
            raise UnsupportedError("Stage 2 offloads only master weights: set amp_level=O2.")
        weights = [p for p in self.workload.seeded()[0].parameters() if not p.stop_gradient]
        if not 1 < self.case.world_size <= len(weights):
            raise UnsupportedError(f"Sharding needs from 2 ranks to as many as the model's {len(weights)} weights.")
        if self.stage > 1 and self.case.device == "cpu":
            raise UnsupportedError(f"Stage {self.stage} needs group_sharded_parallel, which refuses the CPU.")
        if self.stage > 1 and self.case.precision == "fp64":
            raise UnsupportedError("group_sharded_parallel keeps its buffers in float32 or narrower.")
        if self.stage == 3 and self.case.verify.resume and not CAN_RESUME:
            raise UnsupportedError("This Paddle cannot load weights into a model that stage 3 has wrapped.")
        shims = ["gloo_groups", "tensor_parallel"] if self.fleet else ["gloo_groups"]
        float16_weights = self.case.master_weights and self.case.precision == "fp16"
        shims += ["stage2_scaling"] if self.stage == 2 and float16_weights else []
        shims += ["stage3_decay"] if self.stage == 3 and self.case.optimizer.name == "AdamW" else []
        return replace(super().setup(), shims=tuple(shims))

    def train(self) -> None:
        dist.init_parallel_env()
        network, inner = self.build()
        named = layers.parameters(network)
        start_apart(named, dist.get_rank())
        if self.stage == 1:
            fleet.init(is_collective=True, strategy=self._fleet_strategy())
            model, optimizer = fleet.distributed_model(network), fleet.distributed_optimizer(inner)
            scaler = fleet.distributed_scaler(self.scaler())
        else:
            # By default, stage 3 slices only weights larger than any of a small model's.
            slicing = {"segment_size": 0, "exclude_layer": kept_whole(network)}
            model, optimizer, scaler = dist.sharding.group_sharded_parallel(
                network, inner, LEVELS[self.stage], self.scaler(), offload=bool(self.offload), **slicing
            )

        self.fit(named, model, optimizer, scaler)

    def checkpointed(self, model: nn.Layer, optimizer: Any, scaler: Any) -> Checkpointed:
        return (Gathered if self.stage == 3 else Checkpointed)(model, optimizer, scaler)

    def _fleet_strategy(self) -> Any:
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": self.case.world_size}
        strategy.hybrid_configs["sharding_configs"].accumulate_steps = self.case.passes
        return switches.apply(strategy, self.fleet)
