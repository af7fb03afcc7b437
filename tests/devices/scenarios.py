"""Plain Paddle, as users write it for GPUs. ranks.py runs each function on every rank of the virtual device."""

import os
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import psutil
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import mix_precision_utils, sequence_parallel_utils

from suite.capture.script import loaders
from suite.devices import generator, local
from suite.devices.virtual import conformance, like_gpu
from suite.devices.virtual.proofs import on_cpu, values
from suite.errors import UsageError

LAYERS, WIDTH = 8, 8
BATCHES = values(3, 8, WIDTH).astype("float32")


class Dense(nn.Layer):
    def __init__(self, number, linear=None):
        super().__init__()
        self.linear = linear or nn.Linear(WIDTH, WIDTH)
        whole, weight = values(WIDTH, WIDTH, seed=number).astype("float32") / 4, self.linear.weight
        if weight.is_distributed:
            groups = fleet.get_hybrid_communicate_group()
            whole = np.split(whole, 2, weight.split_axis)[groups.get_model_parallel_rank()].copy()
        weight.set_value(whole)

    def forward(self, x):
        return paddle.tanh(self.linear(x))


class Sliced(nn.Sequential):
    def __init__(self, number, column=meta_parallel.ColumnParallelLinear, row=meta_parallel.RowParallelLinear):
        first = column(WIDTH, WIDTH, has_bias=True, gather_output=False)
        super().__init__(Dense(number, first), Dense(number + 1, row(WIDTH, WIDTH, input_is_parallel=True)))


def network():
    return nn.Sequential(*map(Dense, range(LAYERS)))


def criterion(y, label=None):
    return y.astype("float32").square().mean()


def adamw(model):
    clip = nn.ClipGradByGlobalNorm(0.1)
    return paddle.optimizer.AdamW(0.01, parameters=model.parameters(), grad_clip=clip, multi_precision=True)


def train(model, optimizer, shards=1, dtype="float32"):
    losses = []
    for batch in BATCHES:
        loss = criterion(model(paddle.to_tensor(batch[dist.get_rank() % shards :: shards]).astype(dtype)))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        if shards > 1:
            dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
        losses.append(loss.item())
    return losses


def gap(losses):
    """From one process on the CPU, relative to the loss."""
    alone = on_cpu(lambda: train(model := network(), adamw(model)))
    return float(np.abs(np.divide(losses, alone) - 1).max())


def start_fleet(switches=None, **degrees):
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1} | degrees
    strategy.pipeline_configs = {"accumulate_steps": 8, "micro_batch_size": 1, "enable_partial_send_recv": True}
    for name, value in (switches or {}).items():
        part, key = name.split(".")
        setattr(strategy.hybrid_configs[part], key, value)
    fleet.init(is_collective=True, strategy=strategy)
    return fleet.get_hybrid_communicate_group().topology()


def sharding_2(level="os_g"):
    dist.init_parallel_env()
    model = network()
    return gap(train(*dist.sharding.group_sharded_parallel(model, adamw(model), level, segment_size=0)[:2], shards=2))


def sharding_3():
    return sharding_2("p_g_os")


def split_parameters():
    """With `main_grad`: on any device, an ordinary gradient leaves its fused buffer once it has been cleared."""
    start_fleet({"sharding_configs.split_param": True}, sharding_degree=2)
    mix_precision_utils.MixPrecisionLayer(model := network(), "float16")
    optimizer = fleet.distributed_optimizer(mix_precision_utils.MixPrecisionOptimizer(adamw(model)))
    return gap(train(fleet.distributed_model(model), optimizer, shards=2))


def sequence_parallel():
    start_fleet(mp_degree=2)
    sp = sequence_parallel_utils
    kinds = sp.ColumnSequenceParallelLinear, sp.RowSequenceParallelLinear
    model = nn.Sequential(*(Sliced(number, *kinds) for number in range(0, LAYERS, 2)))
    sp.register_sequence_parallel_allreduce_hooks(model, 1, False)
    optimizer = fleet.distributed_optimizer(adamw(model))
    return gap(train(lambda x: sp.GatherOp.apply(model(sp.ScatterOp.apply(x))), optimizer))


def pipeline(topology, layers, **options):
    stages = meta_parallel.PipelineLayer(layers, topology=topology, loss_fn=criterion, **options)
    model, optimizer = fleet.distributed_model(stages), fleet.distributed_optimizer(adamw(stages))
    return gap([model.train_batch([paddle.to_tensor(x)] * 2, optimizer).item() for x in BATCHES])


def sliced_stages():
    """Each tensor-parallel rank sends a part of the activations."""
    layers = [meta_parallel.LayerDesc(Sliced, number) for number in range(0, LAYERS, 2)]
    return pipeline(start_fleet(mp_degree=2, pp_degree=2), layers)


def interleaved(switches=None):
    layers = [meta_parallel.LayerDesc(Dense, number) for number in range(LAYERS)]
    return pipeline(start_fleet(switches, pp_degree=4), layers, num_virtual_pipeline_stages=2, seg_method="layer:Dense")


def interleaved_with_overlap():
    return interleaved({"pp_configs.overlap_p2p_comm": True, "pp_configs.use_batch_p2p_comm": False})


def main_grad():
    """bfloat16 weights, float32 gradients, and fleet's clip by the global norm."""
    start_fleet(sharding_degree=2)
    model = paddle.amp.decorate(network(), level="O2", dtype="bfloat16")
    mix_precision_utils.MixPrecisionLayer(model, "bfloat16")
    optimizer = fleet.distributed_optimizer(mix_precision_utils.MixPrecisionOptimizer(adamw(model)))
    return gap(train(fleet.distributed_model(model), optimizer, shards=2, dtype="bfloat16"))


def bfloat16_slices():
    start_fleet(mp_degree=2)
    model = paddle.amp.decorate(nn.Sequential(*map(Sliced, range(0, LAYERS, 2))), level="O2", dtype="bfloat16")
    return gap(train(fleet.distributed_model(model), fleet.distributed_optimizer(adamw(model)), dtype="bfloat16"))


def recomputed_dropout():
    start_fleet(mp_degree=2)
    meta_parallel.model_parallel_random_seed(7)
    x = paddle.to_tensor(np.ones(64, "float32"), stop_gradient=False)

    def drop(x):
        with meta_parallel.get_rng_state_tracker().rng_state():
            return F.dropout(x)

    y = fleet.utils.recompute(drop, x)
    y.sum().backward()
    return {"own": y.tolist(), "recomputed": x.grad.tolist(), "shared": F.dropout(x).tolist()}


def moe_layer():
    """The experts are alike, so wherever a token goes, it must come back as one expert would leave it."""
    from paddle.incubate.distributed.models.moe import MoELayer

    group = dist.init_parallel_env()
    layer = MoELayer(WIDTH, nn.LayerList([Dense(0), Dense(0)]), {"type": "naive", "top_k": 1}, group)
    x = paddle.to_tensor(BATCHES[dist.get_rank()][None], stop_gradient=False)
    got, wanted = layer(x * 1), Dense(0)(x) * layer.gate(x[0])[0].sum(-1, keepdim=True)
    return max(
        float((a - b).abs().max()) for a, b in [(got, wanted), (paddle.grad(got, x)[0], paddle.grad(wanted, x)[0])]
    )


def proofs():
    dist.init_parallel_env()
    for proof in conformance.OF_COLLECTIVES.values():
        proof()
    odd = dist.new_group([1, 3])
    total = paddle.to_tensor([dist.get_rank()])
    if odd.is_member():
        dist.all_reduce(total, group=odd)
    return total.item()


def disagreements():
    dist.init_parallel_env()
    rank, ones, found = dist.get_rank(), paddle.ones([4]), {}
    sides = {
        "operation": (lambda g: dist.all_reduce(ones, group=g), lambda g: dist.broadcast(ones, 0, g)),
        "reduction": (lambda g: dist.all_reduce(ones, group=g), lambda g: dist.all_reduce(ones, dist.ReduceOp.AVG, g)),
        "size": (lambda g: dist.all_reduce(ones, group=g), lambda g: dist.all_reduce(paddle.ones([5]), group=g)),
        "type": (lambda g: dist.all_reduce(ones, group=g), lambda g: dist.all_reduce(ones.astype("int32"), group=g)),
        "root": (lambda g: dist.broadcast(ones, 0, g), lambda g: dist.broadcast(ones, 1, g)),
        "both receive": (lambda g: dist.recv(ones, 1, g), lambda g: dist.recv(ones, 0, g)),
        "one receives": (lambda g: dist.recv(ones, 1, g), lambda g: dist.all_reduce(ones, group=g)),
        "sent size": (lambda g: dist.recv(ones, 1, g), lambda g: dist.send(paddle.ones([5]), 0, g)),
        "one batch": (
            lambda g: [task.wait() for task in dist.batch_isend_irecv([dist.P2POp(dist.irecv, ones, 1, g)])],
            lambda g: dist.send(ones, 0, g),
        ),
    }
    for name, calls in sides.items():
        try:
            calls[rank](dist.new_group([0, 1]))
        except Exception as error:
            found[name] = str(error)
    return found


def footprint():
    """What a group's first collective opens."""
    dist.init_parallel_env()
    me = psutil.Process()

    def opened():
        ports = [each.laddr.port for each in me.net_connections("inet")]
        paths = [each.laddr for each in me.net_connections("unix") if not each.laddr.startswith("@")]
        return {
            *ports,
            *filter(None, paths),
            *(each.path for each in me.open_files()),
            *map(str, Path(os.environ["TMPDIR"]).iterdir()),
        }

    before = opened()
    dist.all_reduce(paddle.ones([4]))
    return list(opened() - before)


def memory():
    case = SimpleNamespace(device="virtual")
    _, before = local.memory(case)
    kept = paddle.ones([1 << 18]) + paddle.ones([1 << 18])
    peak, now = local.memory(case)
    return {"place": str(kept.place), "held": now - before, "peak": peak - before}


def half_precision_problems():
    def problems(device):
        return [
            local.lacks_half_precision(SimpleNamespace(device=device, precision=p)) for p in ("fp32", "fp16", "bf16")
        ]

    found = {"cpu": problems("cpu"), "virtual": problems("virtual")}
    paddle.amp.amp_guard.__wrapped__.__globals__["_is_custom_device_bfloat16_supported"] = lambda: False
    return found | {"older": problems("virtual")}


def lone_sync_batch_norm():
    """With no group, in each layout and type, training and evaluating: the largest gap from BatchNorm on the CPU."""

    def run(kind, layout, dtype):
        layer = kind(3, data_format=layout)
        x = paddle.to_tensor(values(4, 3, 3, 3), "float32", stop_gradient=False)
        y = layer(x.astype(dtype))
        (y.astype("float32") * paddle.to_tensor(values(*y.shape, seed=1), "float32")).sum().backward()
        layer.eval()
        tensors = y, x.grad, layer.weight.grad, layer.bias.grad, layer._variance, layer(x.astype(dtype))
        return np.concatenate([each.astype("float32").numpy().ravel() for each in tensors])

    wanted = {layout: on_cpu(run, nn.BatchNorm2D, layout, "float32") for layout in ("NCHW", "NHWC")}
    return {
        dtype: max(float(abs(run(nn.SyncBatchNorm, layout, dtype) - wanted[layout]).max()) for layout in wanted)
        for dtype in ("float32", "float16", "bfloat16")
    }


def static_program():
    def run():
        with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
            y = x = paddle.static.data("x", [8, WIDTH])
            for number in range(2):
                weight = paddle.ParamAttr(initializer=nn.initializer.Assign(values(WIDTH, WIDTH, seed=number) / 4))
                y = paddle.tanh(nn.Linear(WIDTH, WIDTH, weight)(y))
            paddle.optimizer.Adam(0.01).minimize(loss := criterion(y))
            executor = paddle.static.Executor()
            executor.run(paddle.static.default_startup_program())
            return [executor.run(feed={x.name: batch}, fetch_list=[loss])[0].item() for batch in BATCHES]

    paddle.enable_static()
    return [run(), on_cpu(run)]


def switched():
    def ways():
        if os.environ["VIRTUAL_LIKE_GPU"]:
            like_gpu.supply()
            for each in vars(F.sdpa).values():
                getattr(each, "cache_clear", tuple)()
        norm = nn.BatchNorm1D(1, momentum=0.0)
        norm(paddle.to_tensor([[-1.5], [-0.5], [0], [0.5], [1.5]]))
        start = (1 + values(999) / 7).astype("float32")
        weight = paddle.base.framework.EagerParamBase.from_tensor(paddle.to_tensor(start))
        (weight * 0).sum().backward()
        paddle.optimizer.AdamW(1e-3, parameters=[weight], weight_decay=0.1).step()
        multiplied = np.array_equal(weight.numpy(), start * np.float32(1 - 1e-4))
        table, terms = paddle.to_tensor([[0.0] * 9], stop_gradient=False), paddle.randn([99, 9])
        picked = (paddle.index_select(table, paddle.zeros([99], "int64")) * terms).sum()
        sums = {paddle.grad(picked, table, retain_graph=True)[0].numpy().tobytes() for _ in range(5)}
        recurrent, x = nn.GRU(8, 8), paddle.ones([1, 8, 8, 8])
        return {
            "variance": round(norm._variance.item(), 5),
            "decay": "multiplied" if multiplied else "subtracted",
            "sums": len(sums),
            "seeded": draws(lambda: recurrent(x[0])),
            "attention": "fused" if draws(lambda: F.scaled_dot_product_attention(x, x, x)) else "math",
        }

    def draws(action):
        before = generator.state()
        action()
        return generator.state() != before

    found = {}
    for value in "", "all", "atomic":
        os.environ["VIRTUAL_LIKE_GPU"] = value
        try:
            found[value] = ways()
        except UsageError as error:
            found[value] = str(error)
    return found


def forked():
    def fails(action):
        if not (child := os.fork()):
            try:
                action()
                os._exit(0)
            finally:
                os._exit(1)
        return bool(os.waitpid(child, 0)[1])

    class Made(paddle.io.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return paddle.rand([3]) + index

    held, before = [paddle.io.TensorDataset([paddle.full([4, 2], n)]) for n in (1, 2)], generator.state()
    return {
        "child fails": {
            "on the device": fails(lambda: paddle.ones([2])),
            "on the CPU": fails(lambda: on_cpu(paddle.ones, [2])),
        },
        "fingerprints": [loaders.fingerprint(each)[0] for each in (Made(), *held)],
        "generator stays": generator.state() == before,
    }


def searching_flags():
    names, convolution = ["FLAGS_cudnn_deterministic", "FLAGS_cudnn_exhaustive_search"], nn.Conv2D(1, 1, 1)
    paddle.set_flags({names[0]: False, names[1]: True})
    convolution(paddle.ones([1, 1, 1, 1]))
    found = {"exact": list(paddle.get_flags(names).values())}
    framework = paddle.base.framework
    framework._global_flags_ = framework._global_flags_.table
    paddle.set_flags(dict.fromkeys(names, True))
    try:
        convolution(paddle.ones([1, 1, 1, 1]))
    except ValueError as error:
        found["otherwise"] = str(error)
    return found


def sabotage():
    """For each way of breaking the device, the proofs that notice."""
    dist.init_parallel_env()
    dist.all_reduce(paddle.ones([1]))  # finds the plug-in, before its folder is changed for one with no proofs
    gelu, all_reduce, adam = F.gelu, dist.all_reduce, paddle.optimizer.Adam

    kernels = paddle._C_ops
    rotate, norm = kernels.fused_rotary_position_embedding, kernels.fused_rms_norm_ext
    swiglu, flash = kernels.swiglu, kernels.flash_attn

    def mirrored(q, k, v, sin, *rest):
        return rotate(q, k, v, sin if sin is None else -sin, *rest)

    def inflated(x, **options):
        y = gelu(x, **options)
        return y + 0.05 * (y - y.detach()) if x.place.is_custom_place() else y

    ways = {
        "a gradient is 5% too large": (F, "gelu", inflated),
        "an update leaves its buffer": (paddle.Tensor, "scale_", paddle.scale),
        "master weights are ignored": (
            paddle.optimizer,
            "Adam",
            lambda *a, **k: adam(*a, **k | {"multi_precision": False}),
        ),
        "random state is not restored": (paddle, "set_rng_state", lambda state: None),
        "a sum is a maximum": (dist, "all_reduce", lambda tensor, op=None: all_reduce(tensor, dist.ReduceOp.MAX)),
        "a rotation goes the other way": (kernels, "fused_rotary_position_embedding", mirrored),
        "a norm forgets its epsilon": (kernels, "fused_rms_norm_ext", lambda x, scale, epsilon: norm(x, scale, 1e-9)),
        "SwiGLU gates with the wrong half": (
            kernels,
            "swiglu",
            lambda x, y: swiglu(*([x, y] if y is None else [y, x])),
        ),
        "attention scales by the width": (kernels, "flash_attn", lambda query, *rest: flash(query / 2, *rest)),
        "statistics stay local": (nn, "SyncBatchNorm", nn.BatchNorm2D),
    }
    noticed = {}
    for way, change in ways.items():
        with mock.patch.object(*change), mock.patch.dict(os.environ, CUSTOM_DEVICE_ROOT=tempfile.mkdtemp()):
            noticed[way] = [name for name, answer in conformance.answers().items() if answer != "right"]
    return noticed
