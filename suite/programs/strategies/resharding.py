"""Paddle's distributed checkpoints, which one layout saves and another loads."""

from __future__ import annotations

import pickle
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import paddle
import paddle.distributed as dist

from suite.capture import groups, layers, taps
from suite.capture.inventory import listed
from suite.capture.watch import Watch
from suite.schema.messages import Lost
from suite.schema.record import Effect, Note
from suite.trace.arrays import Array
from suite.trace.digests import quick
from suite.trace.kinds import Key
from suite.trace.placements import FlatShard, Placements, Shard, assemble, part_of, shape_of_whole
from suite.trace.steps import Local
from suite.workloads.optimizer import schedule

FLAT = Note(Effect.UNVERIFIED, "the optimizer holds flat or fused slices of the weights", ("resume",))


@dataclass(frozen=True)
class Saved:
    """One rank's. Ranks need share no folder, since its files travel with it."""

    files: dict[str, bytes]
    counters: dict[str, Any]
    """The state of the schedule and of the loss scaler, which is the same on every rank."""
    held: Local
    """What the rank held, to compare with what is loaded."""


class Resharded:
    def __init__(self, watch: Watch, named: layers.Parameters, optimizer: Any, scaler: Any) -> None:
        self._watch, self._named, self._optimizer = watch, named, taps.unwrapped(optimizer)
        self._caller = optimizer if isinstance(optimizer, paddle.optimizer.Optimizer) else self._optimizer
        self._counting = {"schedule": schedule(self._optimizer), "scaler": scaler}

    def save(self) -> bytes:
        held = self._watch.held()
        sliced = any(isinstance(each, FlatShard) for cuts in held.placements.values() for each in cuts)
        if self._on_any_rank(sliced or not set(map(id, listed(self._optimizer))) <= set(map(id, self._named.values()))):
            self._watch.reporter.note(FLAT)
            return b""
        with tempfile.TemporaryDirectory(dir=self._watch.reporter.scratch) as folder:
            dist.save_state_dict(self._state(), folder)
            files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        counters = {name: part.state_dict() for name, part in self._counting.items() if part}
        return pickle.dumps(Saved(files, counters, held))

    def load(self, checkpoint: bytes) -> None:
        """`checkpoint` holds what each rank of the other layout saved."""
        ranks: list[Saved] = [pickle.loads(each) for each in pickle.loads(checkpoint)]
        self._create_state()
        with tempfile.TemporaryDirectory(dir=self._watch.reporter.scratch) as folder:
            for name, content in (file for rank in ranks for file in rank.files.items()):
                Path(folder, name).write_bytes(content)
            dist.load_state_dict(self._state(), folder)
        if counted := ranks[0].counters.get("schedule"):
            self._counting["schedule"].set_state_dict(counted)
        if counted := ranks[0].counters.get("scaler"):  # one that is switched off saves nothing
            self._counting["scaler"].load_state_dict(counted)
        self._watch.reporter.control.send(Lost(_lost([rank.held for rank in ranks], self._watch.held())))

    @staticmethod
    def _on_any_rank(answer: bool) -> bool:
        count = paddle.to_tensor([int(answer)])
        if dist.get_world_size() > 1:
            dist.all_reduce(count)
        return bool(count.item())

    def _create_state(self) -> None:
        """Paddle loads into tensors that exist, and an optimizer makes its own only at its first step."""
        self._optimizer.helper = paddle.base.layer_helper.LayerHelper(type(self._optimizer).__name__)
        block = paddle.base.framework.default_main_program().global_block()
        self._caller._create_accumulators(block, list(filter(layers.is_trained, listed(self._optimizer))))

    def _state(self) -> dict[str, Any]:
        """Under the whole model's names, which do not depend on the layout."""
        masters, state = vars(self._optimizer).get("_master_weights") or {}, {}
        for name, weight in self._named.items():
            filed = masters.get(weight.name, weight).name
            slots = {slot: tensors.get(filed) for slot, tensors in self._optimizer._accumulators.items()}
            for slot, tensor in ({"weight": weight, "master": masters.get(weight.name)} | slots).items():
                if tensor is not None:
                    state[f"{name}.{slot}"] = described(f"{name}.{slot}", tensor, weight)
        return state


def described(key: str, tensor: paddle.Tensor, weight: paddle.Tensor) -> Any:
    """A weight or a piece of its state, with where it lies in the whole. A distributed tensor knows that itself."""
    if weight.is_dist():
        return tensor
    shape = tuple(tensor.shape)
    cuts = groups.placements(weight) if list(shape[-weight.ndim :]) == weight.shape else ()
    starts = {cut.dim % len(shape): cut.start for cut in cuts if isinstance(cut, Shard)}
    offsets = tuple(starts.get(dim, 0) for dim in range(len(shape)))
    return dist.ShardedWeight(key, tensor, shape, shape_of_whole(shape, cuts), offsets)


def _lost(saved: list[Local], loaded: Local) -> list[tuple[str, str]]:
    """Where the ranks kept buffers of their own, the checkpoint may hold those of any of them."""

    def is_kept(key: Key, array: Array) -> bool:
        found = [(rank.placements.get(key, ()), rank.arrays[key]) for rank in saved if key in rank.arrays]
        parts: dict[Placements, Array] = dict(found)
        wholes = [each for cuts, each in found if not cuts] or ([assemble(parts)] if parts else [])
        cuts = loaded.placements.get(key, ())
        return not wholes or any(quick(part_of(whole, cuts)) == quick(array) for whole in wholes)

    return [(key.label, key.name) for key, array in loaded.arrays.items() if not is_kept(key, array)]
