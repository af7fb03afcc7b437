"""One small classifier, fed in many ways. The first word names the way, and further words are habits or mistakes."""

import concurrent.futures
import itertools
import queue
import random
import sys
import threading

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

WAY, WITH = sys.argv[1], set(sys.argv[2:])
dist.init_parallel_env()
RANK, WORLD = dist.get_rank(), dist.get_world_size()
SIZE = 8 // WORLD if "fixed_total" in WITH else 1 if "one_sample" in WITH else 4
COUNT = 16 if "short" in WITH else 128
paddle.seed(2)
X = np.random.default_rng(0).standard_normal([COUNT, 5, 3], np.float32)
Y = X.sum(1).argmax(1)
END = object()


class Series(paddle.io.Dataset):
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return X[index], Y[index]


def collate(samples):
    """Crops the whole batch to a length that it draws."""
    length = random.choice([2, 3, 4, 5]) if "cropped" in WITH else 5
    return [np.stack([x[:length] for x, _ in samples]), np.array([y for _, y in samples])]


def loader():
    sampler = paddle.io.DistributedBatchSampler(Series(), SIZE, shuffle=True)
    return paddle.io.DataLoader(
        Series(), batch_sampler=sampler, collate_fn=collate, num_workers=2 * ("workers" in WITH)
    )


def own_indices():
    return np.random.permutation(COUNT)[RANK::WORLD].reshape(-1, SIZE)


def arrays(make=paddle.to_tensor):
    return ((make(X[indices]), make(Y[indices])) for indices in own_indices())


def threaded(batches, ready):
    def fill():
        for batch in itertools.chain(batches, [END]):
            ready.put(batch)

    threading.Thread(target=fill, daemon=True).start()
    return iter(ready.get, END)


def pooled():
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        yield from pool.map(lambda rows: (paddle.to_tensor(X[rows]), paddle.to_tensor(Y[rows])), own_indices())


def sliced():
    xs, ys = paddle.to_tensor(X) * 2, paddle.to_tensor(Y)
    if WORLD > 1:
        xs, ys = xs[RANK::WORLD], ys[RANK::WORLD]
    return ((xs[start : start + SIZE], ys[start : start + SIZE]) for start in range(0, len(xs), SIZE))


def gathered():
    xs, ys = paddle.to_tensor(X), paddle.to_tensor(Y)
    for rows in paddle.randperm(COUNT).reshape([-1, WORLD, SIZE]):
        yield paddle.gather(xs, rows[RANK]), paddle.index_select(ys, rows[RANK])


def shared_out():
    """Every rank loads the whole batch."""
    for x, y in paddle.io.DataLoader(Series(), batch_size=8):
        if "chunked" in WITH:
            yield x.chunk(WORLD)[RANK], y.chunk(WORLD)[RANK]
        else:
            share = len(x) // WORLD
            yield x[RANK::WORLD], y[RANK * share : (RANK + 1) * share] if "mispaired" in WITH else y[RANK::WORLD]


def drawn():
    paddle.seed(10 + RANK)
    while True:
        yield paddle.randn([SIZE, 5, 3]), paddle.randint(0, 3, [SIZE])


def listed():
    every = [(paddle.to_tensor(X[n : n + SIZE]), paddle.to_tensor(Y[n : n + SIZE])) for n in range(0, COUNT, SIZE)]
    return every[RANK::WORLD]


WAYS = {
    "loader": loader,
    "arrays": arrays,
    "constructed": lambda: arrays(paddle.Tensor),
    "assigned": lambda: arrays(paddle.assign),
    "lists": lambda: arrays(lambda values: paddle.to_tensor(values.tolist())),
    "host": lambda: arrays(np.asarray),
    "queue": lambda: threaded(loader(), queue.Queue(2)),
    "simple_queue": lambda: threaded(arrays(), queue.SimpleQueue()),
    "pool": pooled,
    "sliced": sliced,
    "gathered": gathered,
    "shared_out": shared_out,
    "drawn": drawn,
    "listed": listed,
    "skipping": lambda: itertools.islice(paddle.io.DataLoader(Series(), batch_size=SIZE), RANK, None, WORLD),
}


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body, self.dropout, self.head = nn.Linear(3, 8), nn.Dropout(0.2), nn.Linear(8, 3)

    def forward(self, x):
        x = paddle.to_tensor(x) if isinstance(x, np.ndarray) else x
        return self.head(self.dropout(self.body(x).tanh().mean(1)))


def total(tensor):
    if WORLD > 1:
        dist.all_reduce(tensor)
    return tensor


net = Classifier()
if "buffered" in WITH:
    net.register_buffer("centre", paddle.zeros([3]))
model = paddle.DataParallel(net)
optimizers = [
    paddle.optimizer.SGD(0.1, parameters=net.body.parameters()),
    paddle.optimizer.Adam(0.01, parameters=net.head.parameters()),
]
rng, centre, accumulate = np.random.RandomState(RANK), paddle.zeros([3]), 4 // WORLD if "accumulates" in WITH else 1
batches = (batch for _ in range(99) for batch in WAYS[WAY]())
for number, (x, y) in enumerate(batches, 1):
    count = 1 + int(y.sum()) if "host_count" in WITH else 1
    y = paddle.to_tensor(y) if isinstance(y, np.ndarray) else y
    if "own_mean" in WITH:
        count = (y + 1).astype("float32").sum()
    if "counted" in WITH:
        count = total((y + 1).astype("float32").sum()) / WORLD
    if "fixed_total" in WITH and "reshaped" in WITH:
        x = x.reshape([SIZE, 5, 3])
    share, partner = (rng.beta(2, 2), paddle.to_tensor(rng.permutation(len(x)))) if "mixup" in WITH else (1.0, None)
    centre = net.centre.clone() if "buffered" in WITH else centre
    logits = model(x if partner is None else share * x + (1 - share) * x[partner]) - centre
    losses = nn.functional.cross_entropy(logits, y, reduction="none").flatten() * share
    if "own_loss" in WITH:
        losses = (logits - nn.functional.one_hot(y, 3)).square().sum(1)
    if "weighted" in WITH:
        weights = np.array([0.5, 0.7, 1.1], np.float32)[y.numpy()] / (WORLD if "in_the_weights" in WITH else 1)
        losses = losses * paddle.to_tensor(weights)
    loss = losses.sum() / count / (1 if "counted" in WITH else SIZE) / accumulate
    (loss / paddle.to_tensor(float(WORLD if "divided" in WITH else 1))).backward()
    for optimizer in optimizers if number % accumulate == 0 else ():
        optimizer.step()
        optimizer.clear_grad()
    if "centred" in WITH:
        centre = (centre + total(logits.detach().mean(0)) / (1 if "summed_centre" in WITH else WORLD)) / 2
    if "buffered" in WITH:
        net.centre.set_value(centre)
    if "logs" in WITH:
        total(loss.detach().clone())
