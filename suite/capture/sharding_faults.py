"""Signs of faults in Paddle's sharding. Each gives the cause of a failure, if one follows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2

from suite.capture.holdings import Pairs
from suite.capture.inventory import Inventory
from suite.schema.record import Effect, Note

SLICE = "slice@"
LOST_DECAY = Note(
    Effect.REMARK,
    f"Sharding's stage 3 renames each weight to {SLICE}NAME, for which apply_decay_param_fun gives another answer, "
    f"so AdamW decays the wrong weights. Have that function remove the prefix {SLICE} first.",
    ("update",),
)
DIVIDED_TWICE = Note(
    Effect.REMARK,
    "In its first backward pass, sharding's stage 2 divides twice each float16 gradient that comes before a float32 "
    "one. Set scale_in_opt = True on the model that it returns.",
    ("gradients",),
)


def before_backward(inventory: Inventory) -> Iterator[Note]:
    for wrapper in inventory.layers(GroupShardedStage2):
        kinds = {each.dtype for each in wrapper.parameters() if each.trainable and not hasattr(each, "main_grad")}
        if paddle.float16 in kinds and len(kinds) > 1 and not vars(wrapper).get("scale_in_opt", True):
            yield DIVIDED_TWICE


def before_update(optimizer: Any, pairs: Pairs) -> Iterator[Note]:
    decays = getattr(optimizer, "_apply_decay_param_fun", None)
    sliced = [tensor.name for tensor, _ in pairs if tensor.name.startswith(SLICE)] if decays else []
    if decays and any(bool(decays(name)) != bool(decays(name.removeprefix(SLICE))) for name in sliced):
        yield LOST_DECAY
