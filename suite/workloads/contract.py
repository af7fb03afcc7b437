"""What a `Workload` must give. A breach is named here, and not met later as an error in the suite's own code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from suite.errors import UsageError
from suite.trace import nests
from suite.trace.digests import digest
from suite.workload import Workload

SAMPLES_TRIED, DEEPEST = 8, 16


def _breach(workload: Workload, member: str, demand: str) -> UsageError:
    return UsageError(f"{type(workload).__name__}.{member} must {demand}.")


def checked_network(workload: Workload, network: Any) -> paddle.nn.Layer:
    if not isinstance(network, paddle.nn.Layer):
        raise _breach(workload, "network", f"return a paddle.nn.Layer, not {type(network).__name__}")
    if all(parameter.stop_gradient for parameter in network.parameters()):
        raise _breach(workload, "network", "have a weight to train")
    return network


def checked_loss(workload: Workload, loss: Any) -> paddle.Tensor:
    if not isinstance(loss, paddle.Tensor) or loss.size != 1:
        found = f"one of shape {list(loss.shape)}" if isinstance(loss, paddle.Tensor) else type(loss).__name__
        raise _breach(workload, "loss", f"return the batch's mean as a tensor of one number, not {found}")
    return loss


def checked_pair(workload: Workload, member: str, given: Any) -> tuple[Any, Any]:
    """An input and its label, or a batch of each, with arrays for leaves."""
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise _breach(workload, member, "return two things, the input and its label: put several inputs in a dict")
    inputs, label = (_arrays(workload, member, part, 0) for part in given)
    if isinstance(inputs, Mapping) and not all(isinstance(key, str) for key in inputs):
        raise _breach(workload, member, "name its inputs with strings: they are given to the network as keywords")
    return inputs, label


def _arrays(workload: Workload, member: str, part: Any, depth: int) -> Any:
    if depth > DEEPEST:
        raise _breach(workload, member, f"nest its dicts and tuples no more than {DEEPEST} deep")
    if isinstance(part, Mapping) and part:
        return {key: _arrays(workload, member, each, depth + 1) for key, each in part.items()}
    if isinstance(part, tuple) and not all(isinstance(each, int | float) for each in part):
        return tuple(_arrays(workload, member, each, depth + 1) for each in part)
    try:
        array = np.asarray(part)
    except ValueError:  # a list of arrays of unequal shapes
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise _breach(workload, member, f"give arrays of numbers, or dicts and tuples of them, not {part!r:.40}")
    return array


def stacks(workload: Workload) -> bool:
    return type(workload).collate is Workload.collate


def collated(workload: Workload, samples: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    if stacks(workload) and not same_shapes(samples):
        raise _breach(workload, "sample", "always give the same shapes and keys, unless `collate` makes them fit")
    return checked_pair(workload, "collate", workload.collate(samples))


def same_shapes(pairs: list[tuple[Any, Any]]) -> bool:
    shapes = [nests.mapped(lambda array: str(array.shape), pair) for pair in pairs]
    return all(shape == shapes[0] for shape in shapes)


def samples(workload: Workload) -> list[tuple[Any, Any]]:
    drawn = (workload.sample(np.random.default_rng(seed)) for seed in range(SAMPLES_TRIED))
    return [checked_pair(workload, "sample", sample) for sample in drawn]


def check_samples(workload: Workload) -> None:
    if _digest(samples(workload)) != _digest(samples(workload)):
        raise _breach(workload, "sample", "draw from `rng` alone: the reference has to repeat its samples")
    if _digest(collated(workload, samples(workload))) != _digest(collated(workload, samples(workload))):
        raise _breach(workload, "collate", "give the same batch for the same samples: the reference has to repeat it")


def _digest(nest: Any) -> str:
    return digest(*nests.leaves(nest))
