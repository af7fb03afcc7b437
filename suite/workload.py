"""The class that a model implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from suite.trace import nests

if TYPE_CHECKING:
    import numpy as np
    import paddle
    from numpy.typing import NDArray


class Workload(ABC):
    """A single-device model, its loss and the shape of its data. It knows nothing of ranks or strategies.

    The keys of its YAML file become the constructor's arguments.
    """

    reference = "per_shard"
    """`global_batch` if the loss calls a collective itself, `none` if the model does not fit on one device."""

    @abstractmethod
    def network(self) -> paddle.nn.Layer:
        """Build the layers. `forward` takes one batch of inputs."""

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> tuple[Any, Any]:
        """Draw one synthetic input and its label, without a batch axis, from `rng` alone.

        Each is an array, or a dict or tuple of arrays. `forward` is given a dict as keywords, and a tuple in order.
        """

    @abstractmethod
    def loss(self, output: Any, label: Any) -> paddle.Tensor:
        """The mean loss of a batch."""

    def collate(self, samples: list[tuple[Any, Any]]) -> tuple[Any, Any]:
        """Make one batch of inputs and one of labels. This stacks them: override it to pad samples that vary."""
        import numpy as np  # slow to import, and every command imports this module

        return nests.mapped(lambda *arrays: np.stack(arrays), *samples)

    def terms(self, labels: Any) -> int:
        """How many terms `loss` averages over. A masked loss counts its unmasked labels here."""
        return len(next(nests.leaves(labels)))

    def from_data(self, item: NDArray[Any], label: NDArray[Any]) -> tuple[Any, Any]:
        """Make a sample of real data: pixels in [-1, 1], shaped as the input, with their class; or bytes of text."""
        return item, label
