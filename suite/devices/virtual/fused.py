"""Proofs of the fused kernels, forward and backward, each against its formula in plain operators on the CPU."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from numpy.testing import assert_allclose

from suite.devices import attention, switches
from suite.devices.virtual.proofs import HALVES, differentiated, on_cpu, values

Operation = Callable[..., paddle.Tensor]
ROUNDING = {"float64": 1e-13, "float32": 1e-6, **HALVES}
EPSILON = 2.0**-10


def _agree(name: str, fused: Operation, plain: Operation, shapes: Any, dtypes: Any = ROUNDING) -> None:
    """Where this release has the kernel. Its first word names it."""
    if not hasattr(paddle._C_ops, name.split()[0]):
        return
    wanted = on_cpu(differentiated, plain, shapes, "float64")
    for dtype in dtypes:
        for got, exact in zip(differentiated(fused, shapes, dtype), wanted, strict=True):
            assert got.dtype == getattr(paddle, dtype), f"{name} in {dtype} gives another type"
            limit = 4 * ROUNDING[dtype] * abs(exact.numpy()).max()
            assert_allclose(got.astype("float64"), exact, rtol=0, atol=limit, err_msg=f"{name} in {dtype}")


def _rms(x: paddle.Tensor, scale: Any = 1, bias: Any = 0) -> paddle.Tensor:
    return x / (x.square().mean(-1, keepdim=True) + EPSILON).sqrt() * scale + bias


def norms() -> None:
    kernels, shapes = paddle._C_ops, [(2, 3, 8), (8,), (8,)]
    narrow = "float32", *HALVES  # Paddle refuses float64 before it asks any device
    _agree("fused_rms_norm_ext", lambda x, w: kernels.fused_rms_norm_ext(x, w, EPSILON)[0], _rms, shapes[:2], narrow)
    _agree("fast_rms_norm", lambda x, w: kernels.fast_rms_norm(x, w, EPSILON)[0], _rms, shapes[:2], narrow)
    if hasattr(F, "rms_norm"):  # before that, the name was the next kernel's
        for count in 1, 2:
            _agree("rms_norm", lambda x, w=None: kernels.rms_norm(x, w, [8], EPSILON)[0], _rms, shapes[:count])
    with_bias = functools.partial(paddle.incubate.nn.functional.fused_rms_norm, epsilon=EPSILON, begin_norm_axis=2)
    _agree("fused_rms_norm_quant", lambda *tensors: with_bias(*tensors)[0], _rms, shapes, narrow)


def swiglu() -> None:
    fused = paddle._C_ops.swiglu
    _agree("swiglu", fused, lambda gate, x: gate * F.sigmoid(gate) * x, [(3, 8), (3, 8)])
    _agree("swiglu of halves", lambda x: fused(x, None), lambda x: F.silu(x[:, :4]) * x[:, 4:], [(3, 8)])


def _rotary(neighbours: bool, time_major: bool, ids: Any, tables: Any) -> None:
    """Over 2 samples of 3 positions, where keys have fewer heads than queries."""
    angles = np.arange(3)[:, None] * 100.0 ** -(np.arange(8) // 2 / 4)
    sin, cos = (np.sin(angles), np.cos(angles)) if tables is None else tables
    order = [1, 0, 2, 3] if time_major else [0, 1, 2, 3]

    def fused(q: paddle.Tensor, k: paddle.Tensor) -> paddle.Tensor:
        given = [None] * 2 if tables is None else [paddle.to_tensor(each).astype(q.dtype) for each in tables]
        options = None if ids is None else paddle.to_tensor(ids), neighbours, time_major, 100.0
        turned = paddle._C_ops.fused_rotary_position_embedding(
            q.transpose(order), k.transpose(order), None, *given, *options
        )
        return paddle.concat(turned[:2], 2).transpose(order)

    def plain(q: paddle.Tensor, k: paddle.Tensor) -> paddle.Tensor:
        x, rows = paddle.concat([q, k], 2), np.arange(3)[None] if ids is None else ids
        pairs = paddle.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        partners = pairs if neighbours else paddle.concat([-x[..., 4:], x[..., :4]], -1)
        return x * paddle.to_tensor(cos[rows][:, :, None]) + partners * paddle.to_tensor(sin[rows][:, :, None])

    _agree("fused_rotary_position_embedding", fused, plain, [(2, 3, 4, 8), (2, 3, 2, 8)])


def rotary_embedding() -> None:
    _rotary(True, False, None, None)
    for neighbours, time_major in itertools.product((True, False), repeat=2):
        ids = np.array([[4, 0, 2], [1, 1, 3]]) if neighbours == time_major else None
        _rotary(neighbours, time_major, ids, values(2, 5, 8))


def _attention(name: str, **options: Any) -> None:
    """Over 2 samples of 5 queries and 6 keys. With dropout, the formula is given the mask that the kernel shows."""
    efficient, masks = name == attention.EFFICIENT, []
    usual = {"rate": 0.0, "causal": False, "testing": False, "softmax": False, "generator": "", "scale": -1.0}

    def call(query: Any, key: Any, value: Any, *bias: Any) -> attention.Attention:
        given = usual | {"query": query, "key": key, "value": value, "longest": -1, "longest_keys": -1} | options
        given["bounds"] = paddle.to_tensor(given.get("bounds", 0), "int32")
        given["bias"] = (
            paddle.to_tensor(given["bias"]).astype(query.dtype) if "bias" in given else next(iter(bias), None)
        )
        arguments = {each: given.get(each) for each in attention.ARGUMENTS[name].split()}
        return attention.Attention(name, getattr(paddle._C_ops, name), arguments)

    def fused(*tensors: Any) -> paddle.Tensor:
        paddle.seed(0)
        return call(*tensors).run()[0]

    shapes = [(2, 5, 4, 4), *[(2, 6, 4 if efficient else 2, 4)] * 2, *[(2, 4, 5, 6)] * efficient]
    if rate := options.get("rate"):
        paddle.seed(0)
        masks.append(call(*(paddle.ones(shape, "float16") for shape in shapes)).kept())
        assert abs(masks[0].mean() - (1 - rate)) < 0.1, f"{name} keeps {masks[0].mean():.0%} of its weights"
    dtypes = [*HALVES, *["float32"] * (efficient or not switches.is_on("attention"))]
    kept = next(iter(masks), None)
    _agree(f"{name} with {list(options)}", fused, lambda *tensors: call(*tensors).by_formula(kept)[0], shapes, dtypes)


def fused_attention() -> None:
    hiding = np.where(values(2, 1, 5, 6) < 1, values(2, 1, 5, 6), -np.inf)
    hiding[0, 0, 1] = -np.inf
    for options in {}, {"causal": True}, {"rate": 0.25}:
        _attention("flash_attn", **options)
        _attention(attention.EFFICIENT, scale=0.25, **options)
    _attention("flash_attn", bias=hiding)
    for causal, count in (True, 1), (True, 2), (False, 2), (False, 4):
        bounds = np.random.default_rng(count).integers(6, size=(2, 2, 6, count))
        _attention("flashmask_attention", causal=causal, bounds=bounds)
    _attention("flashmask_attention", bounds=np.tile([5, 0], (2, 1, 6, 1)), rate=0.25)
    above = np.triu(np.full((32, 32), -np.inf), 1)
    fused = paddle.incubate.softmax_mask_fuse_upper_triangle
    _agree(
        "fused_softmax_mask_upper_triangle", fused, lambda x: F.softmax(x + paddle.to_tensor(above)), [(1, 2, 32, 32)]
    )


OF_FUSED_KERNELS: dict[str, Callable[[], None]] = {
    "fused RMS norms": norms,
    "fused SwiGLU": swiglu,
    "fused rotary embedding": rotary_embedding,
    "fused attention": fused_attention,
}
