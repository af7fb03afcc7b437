"""Asynchronous calls, right and wrong. ranks.py runs each function on every rank of the virtual device."""

import time
from types import SimpleNamespace

import paddle
import paddle.distributed as dist
from paddle.device import Event, Stream, current_stream, stream_guard

from suite.capture import in_flight, layers
from suite.devices import local
from suite.devices.virtual import errors


def outcome(action, *arguments):
    try:
        return action(*arguments)
    except Exception as error:
        return errors.hazard(str(error)) or repr(error)


def own(size=4):
    return paddle.full([size], dist.get_rank() + 1.0)


def exchange(x, out):
    """The ranks of a pair take turns, as NCCL needs."""
    peer = 1 - dist.get_rank()
    return [dist.irecv(out, peer), dist.isend(x, peer)] if peer else [dist.isend(x, peer), dist.irecv(out, peer)]


def batch(x, out):
    peer = 1 - dist.get_rank()
    return dist.batch_isend_irecv([dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, out, peer)])


# Each begins with an input of 4 elements, and leaves its result in `out`.
CALLS = {
    "all_reduce": lambda x, out: [dist.all_reduce(each, sync_op=False) for each in (x, out)],
    "all_gather": lambda x, out: [dist.all_gather([paddle.empty([4]), out], x, sync_op=False)],
    "all_gather into one": lambda x, out: [dist.stream.all_gather(out, x[:2], sync_op=False)],
    "reduce_scatter": lambda x, out: [dist.stream.reduce_scatter(out[:2], x, sync_op=False)],
    "alltoall": lambda x, out: [dist.alltoall_single(out, x, sync_op=False)],
    "isend and irecv": exchange,
    "batch_isend_irecv": batch,
}
TOUCHES = {
    "read": lambda x, out: out * 2,
    "logged": lambda x, out: out.numpy(),
    "copied": lambda x, out: out.clone(),
    "overwritten": lambda x, out: x.scale_(2),
    "overwritten through a view": lambda x, out: x.reshape([2, 2])[0].zero_(),
    "assigned to": lambda x, out: x.__setitem__(1, 7.0),
}


def missing_waits():
    """By call and by what follows it: the result after a wait, and the error without one."""
    dist.init_parallel_env()

    def run(begin, touch, waits):
        x, out = own(), paddle.zeros([4])
        for task in begin(x, out):
            waits and task.wait()
        total = out.sum().item() if waits else None
        error = outcome(touch, x, out)
        paddle.device.synchronize()
        return error if isinstance(error, str) else total

    return {
        call: {name: [run(begin, touch, waits) for waits in (True, False)] for name, touch in TOUCHES.items()}
        for call, begin in CALLS.items()
    }


def poll(task, x):
    while not task.is_completed():
        pass


def on_side_stream(task, x):
    with stream_guard(Stream()):
        task.wait()


def through_side_stream(task, x):
    with stream_guard(side := Stream()):
        task.wait()
    current_stream().wait_stream(side)


def by_cudas_names(task, x):
    cuda = paddle.device.cuda
    with cuda.stream_guard(side := cuda.Stream()):
        task.wait()
    (done := cuda.Event()).record(side)
    cuda.current_stream().wait_event(done)


def watched(task, x):
    local.await_computation(SimpleNamespace(device="virtual"))
    assert layers.array(x).tolist() == [3] * 4


def another_group(task, x):
    dist.all_reduce(own(), group=dist.new_group([0, 1]))


def after_a_send(task, x):
    (dist.send if dist.get_rank() else dist.recv)(own(), 1 - dist.get_rank())


ORDERING = {
    "wait": lambda task, x: task.wait(),
    "synchronize": lambda task, x: paddle.device.synchronize(),
    "barrier": lambda task, x: dist.barrier(),
    "dist.wait for the group": lambda task, x: dist.wait(x, use_calc_stream=False),
    "a later task": lambda task, x: dist.all_reduce(own(), sync_op=False).wait(),
    "a later call that blocks": lambda task, x: dist.broadcast(own(), 0),
    "polling": poll,
    "cuda.synchronize": lambda task, x: paddle.device.cuda.synchronize(),
    "by CUDA's names": by_cudas_names,
    "through a side stream": through_side_stream,
}
NOT_ORDERING = {
    "sleeping": lambda task, x: time.sleep(0.05),
    "asking once": lambda task, x: task.is_completed(),
    "dist.wait for the computation": lambda task, x: dist.wait(x),
    "reading another tensor": lambda task, x: own().numpy(),
    "a wait on a side stream": on_side_stream,
    "another group's task": another_group,
    "a send in the same group": after_a_send,
    "the suite's own read": watched,
}


def ways_to_wait():
    dist.init_parallel_env()
    in_flight.follow()

    def run(way):
        way(dist.all_reduce(x := own(), sync_op=False), x)
        found = outcome(lambda: x.sum().item())
        paddle.device.synchronize()
        return found

    kinds = {"ordering": ORDERING, "not ordering": NOT_ORDERING}
    return {kind: {name: run(way) for name, way in ways.items()} for kind, ways in kinds.items()}


def buckets():
    flat = paddle.zeros([8])
    flat[:4] = own()
    first = dist.all_reduce(flat[:4], sync_op=False)
    flat[4:] = own()
    paddle.zeros_like(flat)
    dist.all_reduce(flat[4:], sync_op=False).wait()
    first.wait()
    return flat.tolist()


def read_while_sent():
    x = own()
    task = dist.broadcast(x, 0, sync_op=False)
    doubled = x * 2 if dist.get_rank() == 0 else None
    task.wait()
    return (x * 2 if doubled is None else doubled).tolist()


def dropped():
    """Memory is freed, and used again, with its collectives still in flight."""
    time.sleep(0.1 * dist.get_rank())
    outs = [paddle.empty([8]) for _ in range(3)]
    for out in outs:
        task = dist.stream.all_gather(out, own(), sync_op=False)
        dist.all_reduce(own(), sync_op=False)
        paddle.zeros([4])
    task.wait()
    return [out.sum().item() for out in outs]


def other_orders():
    groups, tensors = [dist.new_group([0, 1]) for _ in range(2)], [own(), own()]
    for group in groups:
        dist.barrier(group)
    order = (0, 1) if dist.get_rank() else (1, 0)
    for task in [dist.all_reduce(tensors[n], group=groups[n], sync_op=False) for n in order]:
        task.wait()
    return [each.sum().item() for each in tensors]


def on_computation():
    dist.stream.all_reduce(x := own(), use_calc_stream=True)
    return x.tolist()


def right_programs():
    dist.init_parallel_env()
    return {each.__name__: outcome(each) for each in (buckets, read_while_sent, dropped, other_orders, on_computation)}


def side_streams():
    """By what the side stream does, and by which of its two waits are made."""
    side, host, found = Stream(), paddle.ones([4]).cpu(), {}
    works = {
        "kernel": lambda x: x + 0,
        "copy": lambda x: paddle.empty([4]).copy_(x, False),
        "upload": lambda x: host._copy_to(x.place, False),
    }

    def run(work, before, after):
        x = paddle.ones([4])
        before and side.wait_stream(current_stream())
        with stream_guard(side):
            y = work(x)
            (done := Event()).record()
        {"event": current_stream().wait_event, "host": Event.synchronize, "none": id}[after](done)
        return y.sum().item()

    for name, work in works.items():
        for before, after in (True, "event"), (True, "host"), (True, "none"), (False, "event"):
            found[f"{name}, {before}, {after}"] = outcome(run, work, before, after)
    return found


def ring():
    """Of sends that block, of sends that do not, and of a batch."""
    dist.init_parallel_env()
    rank, size, found = dist.get_rank(), dist.get_world_size(), {}
    after, before = (rank + 1) % size, (rank - 1) % size

    def blocking(got, group):
        dist.send(own(), after, group)
        dist.recv(got, before, group)

    def unbatched(got, group):
        for task in [dist.isend(own(), after, group), dist.irecv(got, before, group)]:
            task.wait()

    def batched(got, group):
        calls = [dist.P2POp(dist.isend, own(), after, group), dist.P2POp(dist.irecv, got, before, group)]
        for task in dist.batch_isend_irecv(calls):
            task.wait()

    def late(got, group):
        """A rank that is only slow is no part of a deadlock."""
        time.sleep(0.7 * (rank == 0))
        batched(got, group)

    for way in blocking, unbatched, batched, late:
        got = paddle.zeros([4])
        found[way.__name__] = outcome(way, got, dist.new_group(list(range(size)))) or got[0].item()
    return found


def pair():
    return ring()
