"""A merge gate for PaddlePaddle distributed training. `Workload` is the whole Python API."""

from suite.workload import Workload

__all__ = ["Workload"]
