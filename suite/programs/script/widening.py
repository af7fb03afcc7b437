"""Runs a script in a wider precision than it asks for: where it would make a narrow tensor, it gets a wide one."""

from __future__ import annotations

import functools
import importlib
import re
from typing import Any

import paddle
from paddle.base import core
from paddle.base.data_feeder import convert_dtype
from paddle.base.framework import EagerParamBase

from suite.capture.script.loaders import ITERATORS
from suite.patches import Function, Patches
from suite.trace import nests
from suite.trace.formats import EPSILON

SPELLINGS = {
    "fp16": ("float16", "FP16"),
    "bf16": ("bfloat16", "BF16"),
    "fp32": ("float32", "FP32"),
    "fp64": ("float64", "FP64"),
}
NO_KERNEL = re.compile(r"\(NotFound\) The kernel|must be .*, but got \[float64\]")


class Retyping:
    """Turns dtypes and tensors of some precisions into another's. Paddle has two classes of dtype."""

    def __init__(self, sources: list[str], target: str) -> None:
        self._name, legacy = SPELLINGS[target]
        self._sources = {spelling.upper() for source in sources for spelling in SPELLINGS[source]}
        self._targets = {
            core.DataType: getattr(core.DataType, self._name.upper()),
            core.VarDesc.VarType: getattr(core.VarDesc.VarType, legacy),
        }

    def dtype(self, value: Any) -> Any:
        return self._targets[type(value)] if type(value) in self._targets and value.name in self._sources else value

    def named(self, dtype: Any) -> Any:
        """Of one as users write it: a string or NumPy's, too."""
        name = "" if dtype is None else convert_dtype(dtype).replace("uint16", "bfloat16")
        return self._name if name.upper() in self._sources else dtype

    def __call__(self, value: Any) -> Any:
        if isinstance(value, paddle.Tensor) and value.dtype.name in self._sources and value._is_initialized():
            return core.eager.ops.cast(value, self.dtype(value.dtype))
        return self.dtype(value)


def install(precision: str) -> None:
    patches = Patches("a wider precision")
    wide = Retyping([each for each in EPSILON if EPSILON[each] > EPSILON[precision]], precision)
    _widen_kernels(patches, wide, Retyping(["fp64"], "fp32") if precision == "fp64" else None)

    @patches.around(EagerParamBase, "__init_by_shape__" if hasattr(EagerParamBase, "__init_by_shape__") else "__init__")
    def _(make: Function, /, parameter: Any, shape: Any, dtype: Any, **options: Any) -> None:
        make(parameter, shape, wide.named(dtype), **options)

    @patches.around(paddle.tensor.creation, "_to_tensor_non_static")
    def _(make: Function, /, data: Any, dtype: Any = None, *rest: Any, **options: Any) -> Any:
        made = make(data, wide.named(dtype), *rest, **options)
        if (widened := wide(made)) is not made:
            widened = widened.detach()  # a leaf, as the other was
            widened.stop_gradient = made.stop_gradient
        return widened

    @patches.around(paddle.Tensor, "set_value")
    def _(assign: Function, /, tensor: Any, value: Any, *rest: Any, **options: Any) -> Any:
        narrower = tensor.is_floating_point() and hasattr(value, "dtype") and wide.named(value.dtype) is not value.dtype
        return assign(tensor, paddle.to_tensor(value) if narrower else value, *rest, **options)

    for iterator in ITERATORS:
        patches.around(iterator, "__next__")(lambda take, source: nests.mapped(wide, take(source)))

    @patches.around(importlib.import_module("paddle.amp.auto_cast"), "amp_guard")
    def _(guard: Function, /, enable: bool = True, *rest: Any, **options: Any) -> Any:
        return guard(False, *rest, **options)

    if precision == "fp64":  # a scaler would leave such gradients scaled

        @patches.around(paddle.amp.AmpScaler, "__init__")
        def _(make: Function, /, scaler: Any, enable: bool = True, *rest: Any, **options: Any) -> None:
            make(scaler, False, *rest, **options)


def _widen_kernels(patches: Patches, wide: Retyping, narrow: Retyping | None) -> None:
    """A kernel that has no float64 is run in float32, and what it gives is widened."""
    lacking: set[str] = set()

    def call(name: str, kernel: Function, /, *arguments: Any, **options: Any) -> Any:
        if not paddle.in_dynamic_mode():
            return kernel(*arguments, **options)
        if name.endswith("_"):  # in place, so its tensors must stay the ones they are
            return kernel(*map(wide.dtype, arguments), **options)
        if name not in lacking:
            try:
                return kernel(*nests.mapped(wide, arguments), **options)
            except (RuntimeError, ValueError) as error:
                if not narrow or not NO_KERNEL.search(str(error)):
                    raise
                lacking.add(name)
        assert narrow
        return nests.mapped(wide, kernel(*nests.mapped(narrow, arguments), **options))

    for name in set(paddle._C_ops.__all__) - {"view_dtype"}:  # which reads the same bytes as another type
        if not name.startswith("__") and callable(getattr(paddle._C_ops, name)):
            patches.around(paddle._C_ops, name)(functools.partial(call, name))
