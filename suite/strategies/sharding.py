"""Data parallelism in which each rank owns a share of the optimizer's state, or of more."""

from __future__ import annotations

from dataclasses import dataclass, replace

from paddle.distributed import fleet

from suite.errors import UnsupportedError
from suite.record import Place, Promise
from suite.strategies.fleet_eager import FleetEager
from suite.training import layers
from suite.training.loop import Loop


@dataclass
class Sharding(FleetEager):
    stage: int = 1

    def promise(self) -> Promise:
        weights = [p for p in self.problem.seeded()[0].parameters() if not p.stop_gradient]
        if not 1 < self.case.world_size <= len(weights):
            raise UnsupportedError(
                f"Sharding needs from 2 ranks to one for each of the model's {len(weights)} weights."
            )
        return replace(super().promise(), shims=("gloo_groups",))

    def distribute(self, loop: Loop) -> None:
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": self.case.world_size}
        self.place = Place(dp=self.join(strategy).get_sharding_parallel_rank())
        self.start_apart(self.place.dp)
        self.hand_over(self.network)

    def owned(self) -> layers.Parameters:
        owners = self.optimizer._inner_opt._param2rank
        return {
            name: parameter for name, parameter in self.named.items() if owners.get(parameter.name) == self.place.dp
        }
