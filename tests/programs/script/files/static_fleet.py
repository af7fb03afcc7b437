"""A static program under fleet. Its words choose its style, and any mistake."""

# ruff: noqa: E402, SIM112 - Paddle reads its flags as it is imported
import os
import sys

WORDS = set(sys.argv[1:])
if "pir" not in WORDS:
    os.environ["FLAGS_enable_pir_api"] = "0"

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn, static
from paddle.distributed import fleet

if "pir" in WORDS:
    dist.init_parallel_env()
paddle.enable_static()
paddle.seed(1)
fleet.init(is_collective=True)
rank, ranks = fleet.worker_index(), fleet.worker_num()
size = 8 // ranks if "fixed" in WORDS else 4


def network():
    if "cnn" in WORDS:
        return nn.Sequential(
            nn.Conv2D(1, 4, 3), nn.BatchNorm2D(4), nn.ReLU(), nn.MaxPool2D(2), nn.Flatten(), nn.Linear(16, 3)
        )
    dropout = [nn.Dropout(0.3)] * ("dropout" in WORDS)
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 12), nn.Tanh(), *dropout, nn.Linear(12, 3))


def optimizer_for(parameters):
    clip = nn.ClipGradByGlobalNorm(0.05) if "clip" in WORDS else None
    decay = paddle.regularizer.L2Decay(0.1) if "clip" in WORDS else None
    return paddle.optimizer.Adam(schedule or 0.01, parameters=parameters, grad_clip=clip, weight_decay=decay)


def minimize(optimizer, loss):
    if "by-hand" in WORDS:
        return [paddle.assign(weight - 0.1 * gradient, weight) for weight, gradient in optimizer.backward(loss)]
    if "sparse" in WORDS:
        return optimizer.minimize(loss)
    if "pir" in WORDS:  # fleet cannot rewrite it
        pairs = optimizer.backward(loss)
        for _, gradient in pairs if ranks > 1 else ():
            dist.all_reduce(gradient)
        return optimizer.apply_gradients([(weight, gradient / ranks) for weight, gradient in pairs])
    strategy = fleet.DistributedStrategy()
    strategy.without_graph_optimization = True
    strategy.fuse_all_reduce_ops = not {"fp16", "merge", "pruned"} & WORDS
    if "merge" in WORDS:
        strategy.gradient_merge, strategy.gradient_merge_configs = True, {"k_steps": 4 // ranks, "avg": True}
    if "fp16" in WORDS:
        optimizer = fleet.meta_optimizers.FP16AllReduceOptimizer(optimizer)
    return (optimizer if "unwrapped" in WORDS else fleet.distributed_optimizer(optimizer, strategy)).minimize(loss)


def build(main):
    with static.program_guard(main, startup):
        rows = size if "fixed" in WORDS else None
        images, labels = static.data("images", [rows, 1, 6, 6]), static.data("labels", [rows, 1], "int64")
        net = network()
        shift = nn.Embedding(3, 3, sparse=True)(labels)[:, 0] if "sparse" in WORDS else 0
        loss = nn.functional.cross_entropy(net(images) + shift, labels)
        test = main.clone(for_test=True) if "evaluates" in WORDS else None
        objective = loss * static.data("share", [1]) if "number" in WORDS else loss
        minimize(
            optimizer_for(None if "sparse" in WORDS else net.parameters()),
            objective / ranks if "halved" in WORDS else objective,
        )
    return static.CompiledProgram(main) if "compiled" in WORDS else main, loss, test, [images, labels]


class Pictures(paddle.io.Dataset):
    def __len__(self):
        return 512

    def __getitem__(self, index):
        return np.random.default_rng(index).standard_normal((1, 6, 6), "float32"), np.array([index % 3])


def batches(variables):
    if "loader" in WORDS:
        sampler = paddle.io.DistributedBatchSampler(Pictures(), size, shuffle=True)
        yield from paddle.io.DataLoader(Pictures(), feed_list=variables, batch_sampler=sampler, return_list=False)()
    for start in range(0 if "same-data" in WORDS else rank * size, 512, ranks * size):
        images, labels = zip(*(Pictures()[index] for index in range(start, start + size)), strict=True)
        number = {"share": np.full(1, 1 / ranks, "float32")} if "number" in WORDS else {}
        yield {"images": np.stack(images), "labels": np.stack(labels)} | number


startup = static.Program()
schedule = paddle.optimizer.lr.ExponentialDecay(0.01 * ranks, 0.8) if "schedule" in WORDS else None
programs = [build(static.Program()) for _ in range(2 if "two" in WORDS else 1)]
executor = static.Executor()
executor.run(startup)
if "loads" in WORDS:
    static.load(programs[0][0], f"saved{rank}", executor)
if "loads-weights" in WORDS:
    saved = static.load_program_state(f"saved{rank}")
    static.set_program_state(programs[0][0], {each.name: saved[each.name] for each in programs[0][0].all_parameters()})
for step, feed in enumerate(batches(programs[0][-1])):
    program, loss, test, _ = programs[step % len(programs)]
    print(executor.run(program, feed, [loss] if step % 2 else [], use_prune="pruned" in WORDS))
    if "saves" in WORDS and step == 1:
        static.save(program, f"saved{rank}")
    if schedule:
        schedule.step()
    if test:
        print(executor.run(test, feed, [loss.name]))
