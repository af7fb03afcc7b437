"""Fleet's tensor and pipeline parallelism, alone or with each other, with data parallelism and with sharding."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer

from suite.capture import groups, layers, offloading
from suite.errors import UnsupportedError
from suite.programs.strategies import splitting, stages, switches
from suite.programs.strategies.eager import ONE_RANK, Eager, kept_in, start_apart
from suite.schema.record import Arithmetic, Setup
from suite.trace import nests
from suite.trace.formats import HALF
from suite.workloads import precision
from suite.workloads.base import Batch
from suite.workloads.optimizer import schedule


@dataclass
class Hybrid(Eager):
    mark_tied: bool = True
    chunks: int | None = None
    main_grad: bool | None = None
    fleet: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chunks is not None and (type(self.chunks) is not int or self.chunks < 1):
            raise ValueError("chunks must be a whole number of at least 1")
        if not isinstance(self.main_grad, bool | None):
            raise ValueError("main_grad must be true or false")
        self._chunks = self.chunks or 1

    def setup(self) -> Setup:
        mesh, network = self.case.mesh, self.model_workload().network()
        self._fleet_strategy()
        if self.case.world_size == 1:
            raise UnsupportedError(ONE_RANK)
        shims = ["gloo_groups"]
        if mesh["mp"] > 1:
            splitting.chosen(network, self.case)
            shims.append("tensor_parallel")
            shims += ["embedding_fp64"] if self.case.precision == "fp64" and self.case.plan.vocabulary else []
        if self.fleet and mesh["mp"] == 1:
            shims.append("tensor_parallel")  # it has the collectives that some switches call
        if self._chunks > 1:
            stages.check_interleaving(stages.split(network, self.case, self._chunks), self.case)
        if mesh["sharding"] > sum(map(layers.is_trained, network.parameters())):
            raise UnsupportedError(f"The model has fewer weights than strategy.sharding={mesh['sharding']}.")
        if mesh["pp"] > 1:
            users = stages.tied_weight(stages.split(network, self.case, self._chunks))[1]
            shims += ["mark_tied"] if users and self.mark_tied else []
            stages.learn_routes(self.model_workload())
            self.workload.shard(0, 0)
            shims.append("gloo_p2p")
        setup = super().setup()
        reference = self.unseeded(setup.reference) if mesh.splits_model else setup.reference
        return Setup(reference, Arithmetic(same=mesh["mp"] == 1), shims=tuple(shims))

    def reseed(self, batch: Batch) -> None:
        seed = self.workload.reseed(batch)
        if self.case.mesh["mp"] > 1:
            meta_parallel.model_parallel_random_seed(seed)

    def train(self) -> None:
        dist.init_parallel_env()  # or fleet.init assumes NCCL
        with offloading.building(self.watch.reporter.task) as kept:
            fleet.init(is_collective=True, strategy=self._fleet_strategy())
            network, position = self.build()[0], groups.position()
            if self.case.mesh["mp"] > 1:
                self.split(network)
            named, own = layers.parameters(network), [[network]]
            start_apart(named, position.shard)
            start_apart({name: each for name, each in named.items() if not groups.placements(each)}, position["mp"])
            if (count := self.case.mesh["pp"]) > 1:
                self._feed = stages.StageInputs(stages.learn_routes(self.model_workload()))
                own = stages.split(network, self.case, self._chunks)[position["pp"] :: count]
            kept += [layer.parameters() for stage in own for layer in stage]
        if self.case.mesh["pp"] > 1:
            self._train_in_stages(network, named)
        else:
            self.fit(named, *self._distributed(network, self.workload.optimizer_for(network)))

    def split(self, network: nn.Layer) -> None:
        splitting.apply(network, self.case)

    def _distributed(self, network: nn.Layer, inner: Any) -> tuple[Any, Any, Any]:
        """Fleet's model, optimizer and loss scaler."""
        if self.main_grad:  # gradients then add up in float32, beside their weights
            MixPrecisionLayer(network, HALF.get(self.case.precision, "float16"))
            inner = MixPrecisionOptimizer(inner)
        model, optimizer = fleet.distributed_model(network), fleet.distributed_optimizer(inner)
        return model, optimizer, fleet.distributed_scaler(self.scaler())

    def accumulate(self, model: nn.Layer, optimizer: Any, scaler: Any, batches: list[Batch]) -> None:
        """Fleet broadcasts the inputs of a group's first rank. The others get zeros, so that a lost broadcast shows."""
        receives = isinstance(model, meta_parallel.TensorParallel) and groups.position()["mp"] > 0
        if receives and model._strategy.hybrid_configs["mp_configs"].need_broadcast_data:
            batches = [replace(batch, inputs=nests.mapped(np.zeros_like, batch.inputs)) for batch in batches]
        super().accumulate(model, optimizer, scaler, batches)

    def _train_in_stages(self, network: nn.Layer, named: layers.Parameters) -> None:
        pipeline = self._pipeline(network, named)
        held, inner = kept_in(pipeline, named), self.workload.optimizer_for(pipeline)
        model, optimizer, scaler = self._distributed(pipeline, inner)
        for batches in self.loader(held, model, optimizer, scaler):
            if self.watch.reporter.verifying:
                self.reseed(batches[0])
            with precision.autocast(self.case):
                model.train_batch(self._feed.load(batches), optimizer, schedule(inner), scaler)

    def micro_loss(self, output: Any, labels: Any) -> paddle.Tensor:
        batch = self._feed.batches[len(self.losses)]
        loss = self.model_workload().definition.loss(self._feed.output(output), stages.restored(labels, batch.labels))
        self.losses.append(loss.detach())
        # Paddle divides by the number of micro-batches, in float32, and sends any other dtype as float16.
        share = float(np.float32(1 / self.case.passes))
        return (loss * (batch.scale / share)).astype("float32")

    def _fleet_strategy(self) -> Any:
        case, strategy = self.case, fleet.DistributedStrategy()
        degrees = {f"{axis}_degree": case.mesh[axis] for axis in ("dp", "sharding", "mp", "pp")}
        strategy.hybrid_configs = degrees
        strategy.pipeline_configs = {
            "accumulate_steps": case.passes,
            "micro_batch_size": case.batch_size // case.mesh.shards // case.passes,
            "p2p_cache_shape": self.model_workload().fixed_shapes,
            "enable_partial_send_recv": self._stages_pass_whole_tensors(),
        }
        strategy.hybrid_configs["sharding_configs"].accumulate_steps = case.passes
        return switches.apply(strategy, self.fleet)

    def _stages_pass_whole_tensors(self) -> bool:
        """Fleet assumes so, has each tensor-parallel rank send a part, and would make one tensor of unlike slices."""
        if 1 in (self.case.mesh["mp"], self.case.mesh["pp"]):
            return True
        network = self.model_workload().network()
        return not splitting.slices_may_cross(network, self.case, stages.split(network, self.case, self._chunks))

    def _pipeline(self, network: nn.Layer, named: layers.Parameters) -> Any:
        sequences = stages.split(network, self.case, self._chunks)
        own = range(groups.position()["pp"], len(sequences), self.case.mesh["pp"])
        tied, users = stages.tied_weight(sequences)
        for stage in set(own) & set(users):
            start_apart({name: each for name, each in named.items() if each is tied}, users.index(stage))
        described = stages.describe(sequences, self._feed)
        # With num_stages in place of topology, a hybrid puts layers on the wrong ranks.
        topology = fleet.get_hybrid_communicate_group().topology()
        chunks = {"num_virtual_pipeline_stages": self._chunks, "seg_method": "layer:Stage"} if self._chunks > 1 else {}
        return meta_parallel.PipelineLayer(described, topology=topology, loss_fn=self.micro_loss, **chunks)
