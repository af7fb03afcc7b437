"""Facts about floating-point formats."""

EPSILON = {"fp64": 2.0**-52, "fp32": 2.0**-23, "fp16": 2.0**-10, "bf16": 2.0**-7}
SMALLEST_FP16 = 2.0**-24
HALF = {"fp16": "float16", "bf16": "bfloat16"}
"""The half precisions, each with Paddle's name for its dtype."""


def stored(precision: str) -> str:
    """The precision of weights and optimizer state: mixed precision keeps them in float32."""
    return "fp64" if precision == "fp64" else "fp32"
