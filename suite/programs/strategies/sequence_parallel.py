"""Tensor parallelism in which the ranks also share the work between the cut layers, each taking part of the sequence.

Fleet's layers expect the sequence on the first axis, and a model has it on the second, after the batch.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import paddle
from paddle import nn
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence

from suite.errors import UnsupportedError, UsageError
from suite.programs.strategies import splitting
from suite.programs.strategies.hybrid import Hybrid
from suite.schema.record import Setup
from suite.trace import nests
from suite.workloads import plan


class SequenceParallel(Hybrid):
    """Its loop is that of `Hybrid`. Only the way in which the network is cut differs."""

    def setup(self) -> Setup:
        if self.case.mesh["mp"] == 1:
            raise UnsupportedError("The sequence is shared among the tensor-parallel ranks, and there is only one.")
        setup = super().setup()
        self._check_sequences(self.model_workload().network())
        return setup

    def split(self, network: nn.Layer) -> None:
        runs = self._runs(network)
        inside = {id(layer) for run in runs for stage in run for layer in stage.sublayers()}
        splitting.apply(network, self.case, lambda kind, whole: _linear(kind, whole) if id(whole) in inside else None)
        for run in runs:
            run[0].register_forward_pre_hook(lambda layer, inputs: (_along(sequence.ScatterOp, inputs[0]), *inputs[1:]))
            run[-1].register_forward_post_hook(lambda layer, inputs, output: _along(sequence.GatherOp, output))
            for stage in run:
                stage.forward = functools.partial(self._with_own_masks, stage.forward)
            # Norms and biases see only this rank's part of the sequence, so their gradients must be added up.
            for parameter in (each for stage in run for each in stage.parameters() if not each.is_distributed):
                sequence.mark_as_sequence_parallel_parameter(parameter)
        sequence.register_sequence_parallel_allreduce_hooks(network, self.case.passes, False)

    def _with_own_masks(self, forward: Any, *arguments: Any, **options: Any) -> Any:
        """Each rank holds other positions, so its dropout draws from a generator of its own."""
        self.watch.draws.cut = 1
        with meta_parallel.get_rng_state_tracker().rng_state():
            output = forward(*arguments, **options)
        self.watch.draws.cut = None
        return output

    def _runs(self, network: nn.Layer) -> list[list[nn.Layer]]:
        """Consecutive stages that hold both column and row layers. A pipeline passes on whole sequences."""
        chosen = splitting.chosen(network, self.case).values()

        def holds_both(stage: nn.Layer) -> bool:
            own = set(map(id, stage.sublayers()))
            return {kind for kind, layer in chosen if id(layer) in own} == {"column", "row"}

        stages = plan.stages(network, self.case.plan)
        runs = [list(run) for wanted, run in itertools.groupby(stages, holds_both) if wanted]
        return [[stage] for run in runs for stage in run] if self.case.mesh["pp"] > 1 else runs

    def _check_sequences(self, network: nn.Layer) -> None:
        if not (runs := self._runs(network)):
            raise UnsupportedError("No stage of the model's plan holds both a column layer and a row layer.")
        parts, workload = self.case.mesh["mp"], self.model_workload()

        def check(layer: nn.Layer, inputs: Any, output: Any) -> None:
            if not all(isinstance(each, paddle.Tensor) and each.ndim == 3 for each in ((*inputs, None)[0], output)):
                raise UnsupportedError("Each cut stage must take and give one tensor of batch, sequence and features.")
            if output.shape[1] % parts:
                raise UsageError(f"strategy.mp={parts} does not divide the sequence's {output.shape[1]} positions.")

        for stage in itertools.chain(*runs):
            stage.register_forward_post_hook(check)
        with paddle.no_grad():
            nests.call(network, workload.tensors(workload.batch(workload.ids(0)).inputs))


class _Swap(paddle.autograd.PyLayer):
    """Of batch and sequence. A plain transpose gives a view, and so does its gradient: collectives take neither."""

    @staticmethod
    def forward(context: Any, x: paddle.Tensor) -> paddle.Tensor:
        return paddle.transpose(x, [1, 0, 2]).contiguous().clone()

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return paddle.transpose(gradient, [1, 0, 2]).contiguous().clone()


_swapped = _Swap.apply


def _along(operation: Any, x: paddle.Tensor) -> paddle.Tensor:
    return _swapped(operation.apply(_swapped(x)))


def _linear(kind: str, whole: nn.Linear) -> nn.Layer:
    shape, has_bias = whole.weight.shape, whole.bias is not None
    if kind == "column":
        layer = sequence.ColumnSequenceParallelLinear(*shape, has_bias=has_bias, gather_output=False)
    else:
        layer = sequence.RowSequenceParallelLinear(*shape, has_bias=has_bias, input_is_parallel=True)
    layer.weight.split_axis = 1 if kind == "column" else 0  # Paddle 2 does not say
    layer.register_forward_pre_hook(lambda layer, inputs: _swapped(inputs[0]))
    layer.register_forward_post_hook(lambda layer, inputs, output: _swapped(output))
    return layer
