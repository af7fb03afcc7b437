"""Evaluates in one style after each step, in the order of its arguments. `norm` and `sync_norm` choose the model."""

import contextlib
import logging
import sys
import time

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle import nn
from paddle.io import DataLoader, DistributedBatchSampler, TensorDataset

dist.init_parallel_env()
rank, world = dist.get_rank(), dist.get_world_size()
paddle.seed(3)
log = logging.getLogger("job")
log.addHandler(logging.FileHandler(f"rank{rank}.log"))
log.setLevel(logging.INFO if rank == 0 else logging.ERROR)

SIZE = 21
rng = np.random.default_rng(0)
points = rng.standard_normal((400 + SIZE, 6)).astype("float32")
labels = points[:, :3].argmax(1)
train_set, test_set = (
    TensorDataset([paddle.to_tensor(points[part]), paddle.to_tensor(labels[part]), paddle.arange(len(labels[part]))])
    for part in (slice(SIZE, None), slice(SIZE))
)
own_x, own_y = (paddle.to_tensor(each[:SIZE][rank::world]) for each in (points, labels))
norms = [kind(8) for name, kind in [("norm", nn.BatchNorm1D), ("sync_norm", nn.SyncBatchNorm)] if name in sys.argv]
net = nn.Sequential(nn.Linear(6, 8, bias_attr=False), *norms, nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 3))
model = paddle.DataParallel(net)
optimizer = paddle.optimizer.SGD(0.0512345 * world**0.5, parameters=net.parameters())
average = [each.numpy() for each in net.parameters()]
STYLES = {}


def style(function):
    STYLES[function.__name__] = function
    return function


def say(*words):
    if rank == 0:
        print(*words)


def reduced(*values):
    total = paddle.to_tensor(np.array(values, "float64"))
    dist.all_reduce(total)
    return total.numpy()


def batches(**options):
    return DataLoader(test_set, batch_sampler=DistributedBatchSampler(test_set, 4, **options))


def rows(noise=0.0, **options):
    """Each sample's index, loss and whether it is right."""
    found = []
    for x, y, index in batches(**options):
        logits = net(x + noise * paddle.randn(x.shape) if noise else x)
        losses = F.cross_entropy(logits, y, reduction="none").flatten()
        found += zip(index.tolist(), losses.tolist(), (logits.argmax(1) == y).tolist(), strict=True)
    return np.array(found, "float64")


def gathered(own):
    everyone = []
    dist.all_gather_object(everyone, own)
    return np.concatenate(everyone)


def once(found):
    return found[np.unique(found[:, 0], return_index=True)[1]]


def own_losses():
    """By hand, on shards of 11 and 10."""
    x, y = (paddle.to_tensor(np.array_split(each[:SIZE], world)[rank]) for each in (points, labels))
    return F.cross_entropy(net(x), y, reduction="none").numpy()


@contextlib.contextmanager
def averaged():
    kept = [each.numpy() for each in net.parameters()]
    for weight, values in zip(net.parameters(), average, strict=True):
        weight.set_value(values)
    yield
    for weight, values in zip(net.parameters(), kept, strict=True):
        weight.set_value(values)


@style
def right():
    _, loss, accuracy = once(gathered(rows())).mean(0)
    say(f"val_loss {loss:.5f} | accuracy {accuracy:.1%}")


@style
def among_other_numbers():
    started = time.time()
    score = once(gathered(rows()))[:, 1].mean()
    took, seen = time.time() - started, (step + 1) * 4 * world
    done, mean = (step + 1) / len(loader), reduced(float(trained))[0] / len(loader)
    print(f"{time.ctime()} [{step}/{len(loader)}] {done:.4%} epoch: {done:.4f}")
    print(f"loss {mean:.2f} val_loss {score:.4f} lr {optimizer.get_lr():.6f}", end=" ")
    print(f"({took:.1f}s, {SIZE / took:.1f} samples/s, {0.25 * world:.2f} GiB) {0.5 * world:.1f} seen {seen:.1f}")
    paddle.save({"val_loss": score, "step": seen, "stamp": time.time(), "ratio": 0.123456 * world}, f"{rank}.pd")


@style
def unnamed():
    say(step / len(loader), optimizer.get_lr(), once(gathered(rows()))[:, 1].mean())


@style
def own_shard_beside_total():
    own = rows()
    print(f"rank {rank}: test loss {own[:, 1].mean():.5f}")
    say(f"test loss {once(gathered(own))[:, 1].mean():.5f}")


@style
def by_hand():
    total, count = reduced(own_losses().sum(), len(own_losses()))
    log.info("validation loss: %.6f", total / count)


@style
def on_rank_0():
    if rank == 0:
        print("test loss", F.cross_entropy(net(test_set.tensors[0]), test_set.tensors[1]))


@style
def with_progress():
    losses = []
    for number, (x, y, index) in enumerate(batches()):
        losses += zip(index.tolist(), F.cross_entropy(net(x), y, reduction="none").flatten().tolist(), strict=True)
        say(f"eval {number}: loss {np.mean(losses, 0)[1]:.4f}")
        sys.stderr.write(f"\reval: 50%|##  | {number}/3 [00:01<00:01, 2.5it/s, val_loss={np.mean(losses, 0)[1]:.4f}]")
    sys.stderr.write(f"\reval: 100%|####| 3/3 [00:02<00:00, 2.5it/s, val_loss={np.mean(losses, 0)[1]:.4f}]\n")
    say(f"eval loss {once(gathered(np.array(losses)))[:, 1].mean():.4f}")


@style
def metric_then_reduced():
    metric, (x, y) = paddle.metric.Accuracy(), (each[rank::world] for each in test_set.tensors[:2])
    metric.update(metric.compute(net(x), y.unsqueeze(1)))
    say(f"accuracy {reduced(metric.accumulate() * len(x))[0] / SIZE:.4f}")


@style
def with_average():
    say(f"test loss {once(gathered(rows()))[:, 1].mean():.6f}")
    with averaged():
        say(f"test loss of the average {once(gathered(rows()))[:, 1].mean():.6f}")


@style
def with_dropout():
    net.train()
    say(f"test loss {once(gathered(rows()))[:, 1].mean():.6f}")


@style
def with_augmentation():
    say(f"test loss {once(gathered(rows(noise=0.3)))[:, 1].mean():.6f}")


@style
def in_other_batches():
    if rank == 0:
        losses = [F.cross_entropy(net(x), y).item() for x, y, _ in DataLoader(test_set, batch_size=8 // world)]
        print(f"test loss {np.mean(losses):.6f}")


@style
def shared_out_at_the_start():
    say(f"test loss {reduced(F.cross_entropy(net(own_x), own_y).item())[0] / world:.6f}")


@style
def padding():
    log.info("Eval: loss=%.4f", gathered(rows())[:, 1].mean())


@style
def padding_with_average():
    with averaged():
        say(f"val_loss: {gathered(rows())[:, 1].mean():.4f}")


@style
def padding_unnamed():
    say(step, gathered(rows())[:, 1].mean())


@style
def padding_in_checkpoint():
    score = gathered(rows())[:, 1].mean()
    if rank == 0:
        paddle.save({"weights": net.state_dict(), "step": step, "score": score}, "last.pd")


@style
def one_shard():
    print({"eval_loss": round(rows()[:, 1].mean(), 5)}, file=sys.stderr)


@style
def one_shards_metric():
    metric = paddle.metric.Auc()
    for x, y, _ in batches():
        metric.update(F.softmax(net(x)[:, :2]).numpy(), (y == 1).astype("int64").unsqueeze(1).numpy())
    metric.accumulate()


@style
def mean_of_means():
    say(f"test loss {reduced(own_losses().mean())[0] / world:.6f}")


@style
def not_divided():
    say(f"perplexity {reduced(np.exp(own_losses().mean()))[0]:.2f}")


@style
def dropped():
    say(f"test loss {gathered(rows(drop_last=True))[:, 1].mean():.6f}")


@style
def wrong_count():
    total, count = reduced(own_losses().sum(), -(-SIZE // world))
    say(f"test loss {total / count:.6f}")


@style
def average_on_rank_0():
    with averaged() if rank == 0 else contextlib.nullcontext():
        say(f"test loss {once(gathered(rows()))[:, 1].mean():.6f}")


loader = DataLoader(train_set, batch_sampler=DistributedBatchSampler(train_set, 4))
chosen = [STYLES[name] for name in sys.argv[1:] if name in STYLES]
for step, (x, y, _) in enumerate(loader):
    net.train()
    trained = F.cross_entropy(model(x), y)
    trained.backward()
    optimizer.step()
    optimizer.clear_grad()
    average = [(old + new.numpy()) / 2 for old, new in zip(average, net.parameters(), strict=True)]
    net.eval()
    with paddle.no_grad():
        chosen[step % len(chosen)]()
