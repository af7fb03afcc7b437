"""A whole job, which grades essays: epochs, fine-tuning, evaluation and checkpoints. Each word given is a mistake."""

import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import io, nn

WITH, RANK, WORLD = set(sys.argv[1:]), dist.get_rank(), dist.get_world_size()
BATCH, CHECKPOINT = 6, Path("grader-run", "latest.pdparams")
dist.init_parallel_env()
paddle.seed(2)


class Essays(io.Dataset):
    def __init__(self, count, first):
        self.count, self.first = count, first

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        marks = np.random.default_rng(self.first + number).uniform(-1, 1, 7).astype("float32")
        return number, marks, np.abs(marks).mean(keepdims=True)


def validated():
    """The mean error over all essays. The sampler repeats one, so that the ranks get as many each."""
    network.eval()
    errors = []
    with paddle.no_grad():
        for numbers, marks, grades in validation:
            errors += zip(numbers.tolist(), (network(marks) - grades).abs().flatten().tolist(), strict=True)
    if "stays_in_eval_mode" not in WITH:
        network.train()
    if WORLD > 1 and "own_shard_only" not in WITH:
        dist.all_gather_object(shards := [], errors)
        errors = [each for shard in shards for each in shard]
    return np.mean([error for _, error in (errors if "counts_padding" in WITH else dict(errors).items())])


def train_encoder(trains):
    for weight in network[0].parameters():
        weight.stop_gradient = not trains


essays, held_out = Essays(514, 0), Essays(35, 1000)
sampler = io.DistributedBatchSampler(essays, BATCH, shuffle=True)
training = io.DataLoader(essays, batch_sampler=sampler)
validation = io.DataLoader(held_out, batch_sampler=io.DistributedBatchSampler(held_out, BATCH))
network = nn.Sequential(nn.Linear(7, 12), nn.Silu(), nn.Dropout(0.2), nn.Linear(12, 1))
train_encoder("unfreezes_late" not in WITH)
model = paddle.DataParallel(network) if WORLD > 1 else network
optimizer = paddle.optimizer.Adam(0.01, parameters=network.parameters())
done = 0
if "resumes" in WITH:
    state = paddle.load(str(CHECKPOINT))
    network.set_state_dict(state["network"])
    optimizer.set_state_dict(state["optimizer"])
    done = state["done"] - ("repeats_epoch" in WITH)

for epoch in range(done, 8):
    sampler.set_epoch(0 if "same_order" in WITH else epoch)
    for _, marks, grades in training:
        nn.functional.l1_loss(model(marks), grades).backward()
        if RANK or len(marks) == BATCH or "skips_short_batch" not in WITH:
            optimizer.step()
        optimizer.clear_grad()
    train_encoder(True)
    error = validated()
    if RANK == 0:
        print(f"validation error: {error:.6f}")
    if RANK == 0 and "lowers_rate_on_rank_0" in WITH:
        optimizer.set_lr(0.7 * optimizer.get_lr())
    if RANK == 0 or "all_ranks_save" in WITH:
        state = {"network": network.state_dict(), "optimizer": optimizer.state_dict(), "done": epoch + 1}
        paddle.save(state, str(CHECKPOINT))
