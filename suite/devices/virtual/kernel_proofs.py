"""The device's kernels against the CPU's. Each proof raises AssertionError where they differ."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal

HALVES = {"float16": 2.0**-11, "bfloat16": 2.0**-8}
"""The largest relative error of rounding to each."""
LABELS = [[0], [3], [1], [2]]
# Between them they take every kind of argument: lists, optional tensors, scalars, strings, floats and types.
OPERATIONS: dict[str, tuple[Callable[..., paddle.Tensor], list[tuple[int, ...]]]] = {
    "matmul": (lambda x, y: paddle.matmul(x, y, transpose_y=True), [(2, 3, 8), (5, 8)]),
    "conv2d": (lambda x, w: F.conv2d(x, w, stride=2, padding=1), [(2, 3, 6, 6), (4, 3, 3, 3)]),
    "pool2d": (lambda x: F.avg_pool2d(x, 2), [(2, 3, 4, 4)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, 8, w, b, 1e-3), [(4, 8), (8,), (8,)]),
    "softmax": (lambda x: F.softmax(x, axis=0), [(4, 8)]),
    "gelu": (lambda x: F.gelu(x, approximate=True), [(4, 8)]),
    "scale": (lambda x: paddle.scale(x, 0.3, 0.7), [(4, 8)]),
    "sum": (lambda x: x.sum(axis=[0, 2]), [(40, 3, 50)]),
    "add_n": (lambda x, y: paddle.add_n([x, y]), [(4, 8), (4, 8)]),
    "concat": (lambda x, y: paddle.concat([x, y], 1), [(4, 8), (4, 2)]),
    "slice": (lambda x: x.T[1:6:2] * 2, [(4, 8)]),
    "index": (lambda x: x[1:, paddle.to_tensor([5, 2])], [(4, 8)]),
    "index_put": (lambda x, row: _put(x * 2, row), [(4, 8), (8,)]),
    "embedding": (lambda w: F.embedding(paddle.to_tensor(LABELS), w), [(4, 8)]),
    "cross_entropy": (lambda x: F.cross_entropy(x, paddle.to_tensor(LABELS), reduction="none"), [(4, 8)]),
}


def values(*shape: int, seed: int = 0) -> Any:
    """Sixteenths, which every floating type holds exactly."""
    return np.random.default_rng([seed, *shape]).integers(-32, 32, shape) / 16


def _put(x: paddle.Tensor, row: paddle.Tensor) -> paddle.Tensor:
    x[paddle.to_tensor([3, 1])] = row
    return x


def on_cpu(compute: Callable[..., Any], *arguments: Any) -> Any:
    device = paddle.get_device()
    paddle.set_device("cpu")
    try:
        return compute(*arguments)
    finally:
        paddle.set_device(device)


def _differentiate(name: str, dtype: str) -> list[Any]:
    operation, shapes = OPERATIONS[name]
    inputs = [paddle.to_tensor(values(*shape, seed=n)).astype(dtype) for n, shape in enumerate(shapes)]
    for each in inputs:
        each.stop_gradient = False
    result = operation(*inputs)
    result.backward(paddle.to_tensor(values(*result.shape)).astype(dtype))
    tensors = [result, *(each.grad for each in inputs)]
    # Paddle gives a loss of bfloat16 logits in float32, on any device.
    typed = tensors[1:] if name == "cross_entropy" else tensors
    assert all(each.dtype == inputs[0].dtype for each in typed), f"{name} in {dtype} gives another type"
    return [each.astype("float64").numpy() for each in tensors]


def full_precision() -> None:
    for name in OPERATIONS:
        for dtype, rounding in ("float32", 1e-5), ("float64", 1e-13):
            if (name, dtype) == ("index_put", "float64"):  # the CPU's gradient is wrong, so the device has none
                continue
            for got, wanted in zip(_differentiate(name, dtype), on_cpu(_differentiate, name, dtype), strict=True):
                assert_allclose(got, wanted, rtol=0, atol=rounding * abs(wanted).max(), err_msg=f"{name} in {dtype}")


def half_precision() -> None:
    """A result is rounded once. A gradient may also start from a result that was rounded."""
    for name in OPERATIONS:
        result, *gradients = on_cpu(_differentiate, name, "float32")
        for dtype, rounding in HALVES.items():
            got, *got_gradients = _differentiate(name, dtype)
            assert_allclose(got, result, rtol=rounding, atol=1e-6, err_msg=f"{name} in {dtype}")
            for got, wanted in zip(got_gradients, gradients, strict=True):
                assert_allclose(got, wanted, atol=4 * rounding * abs(wanted).max(), err_msg=f"{name}_grad in {dtype}")


def rounding() -> None:
    """Every finite float16, and the points halfway between neighbours, which round to the even one."""
    exact = np.arange(0x7C00, dtype="uint16").view("float16").astype("float32")
    given = np.concatenate([exact, -(exact[1:] + exact[:-1]) / 2, [65519, 65520, np.inf, np.nan]], dtype="float32")
    with np.errstate(over="ignore"):
        assert_array_equal(paddle.to_tensor(given).astype("float16").astype("float32"), given.astype("float16"))
    ties = paddle.to_tensor([257, 259, 258.9, 257.1], "float32")
    assert_array_equal(ties.astype("bfloat16").astype("float32"), [256, 260, 258, 258])


def _weight(given: Any, dtype: str) -> paddle.Tensor:
    return paddle.base.framework.EagerParamBase.from_tensor(paddle.to_tensor(given).astype(dtype))


def views() -> None:
    """Sharding and tensor fusion keep weights and gradients as slices of one buffer."""
    for dtype in "float32", *HALVES:
        buffer = paddle.ones([8], dtype)
        buffer._slice(2, 4).scale_(3)
        buffer[4::2].add_(paddle.ones([2], dtype))
        weight = _weight(np.zeros(2), dtype)
        buffer._slice(0, 2)._share_buffer_to(weight)
        weight.sum().backward()
        paddle.optimizer.SGD(0.5, [weight], multi_precision=True).step()
        assert_array_equal(buffer.astype("float32"), [0.5, 0.5, 3, 3, 2, 1, 2, 1], err_msg=dtype)


def _optimize(name: str, options: dict[str, Any], dtype: str) -> tuple[Any, Any]:
    weight = _weight(values(16), dtype)
    optimizer = getattr(paddle.optimizer, name)(1e-3, parameters=[weight], multi_precision=dtype in HALVES, **options)
    for step in range(3):
        weight.backward(paddle.to_tensor(values(16, seed=step + 1)).astype(dtype))
        optimizer.step()
        optimizer.clear_grad()
    return optimizer._master_weights.get(weight.name, weight).numpy(), weight.astype("float32").numpy()


def optimizers() -> None:
    """Master weights must move as float32 weights do, by steps that are too small for half precision to hold."""
    merged = {"use_multi_tensor": True}
    plain: list[tuple[str, dict[str, Any]]] = [(name, {}) for name in ("SGD", "Momentum", "Adam", "AdamW", "Lamb")]
    for name, options in [*plain, ("Momentum", merged), ("Adam", merged)]:
        wanted, _ = on_cpu(_optimize, name, {}, "float32")
        for dtype in "float32", *HALVES:
            master, weight = _optimize(name, options, dtype)
            assert_allclose(master, wanted, rtol=1e-6, atol=1e-8, err_msg=f"{name} in {dtype}")
            assert_allclose(weight, master, rtol=HALVES.get(dtype, 0), atol=1e-7, err_msg=f"{name} in {dtype}")


def random_state() -> None:
    state = paddle.get_rng_state()
    first, second = (F.dropout(paddle.ones([256])).numpy() for _ in range(2))
    paddle.set_rng_state(state)
    assert not np.array_equal(first, second), "dropout repeats its mask"
    assert_array_equal(F.dropout(paddle.ones([256], "float16")), first)


PROOFS: dict[str, Callable[[], None]] = {
    "kernels in float32 and float64": full_precision,
    "kernels in float16 and bfloat16": half_precision,
    "rounding to half precision": rounding,
    "updates in place, through views": views,
    "optimizers and master weights": optimizers,
    "random state": random_state,
}
