"""What sharding's stage 3 needs beyond the other stages, since no rank holds whole weights."""

from __future__ import annotations

from paddle import nn
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3

from suite.programs.eager import Checkpointed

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
