"""The least time that this GPU needs for a row's bytes and arithmetic, measured in the same run."""

from functools import cache, partial

import torch
from torch import Tensor

from aiter_like.bench.timing import time_in_graph
from aiter_like.device import native_e4m3
from aiter_like.jit.decorator import compile_ops


@compile_ops("floor", mutates=("destination",))
def move_bytes(source: Tensor, destination: Tensor) -> None: ...


@cache
def matmul_flops_per_us(in_fp8: bool) -> float:
    a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    product = partial(torch.mm, a, b)
    if in_fp8 and torch.cuda.get_device_capability() >= (8, 9):
        fp8, one = native_e4m3(a.device), torch.ones(1, device="cuda")
        product = partial(torch._scaled_mm, a.to(fp8), b.to(fp8).T, one, one, out_dtype=a.dtype)
    return 2 * 8192**3 / time_in_graph(product)


def floor_us(bytes_read: int, bytes_written: int, flops: int, in_fp8: bool = False) -> float:
    source = torch.rand(bytes_read // 16 + 1, 4, device="cuda")
    destination = torch.empty(bytes_written // 16 + 1, 4, device="cuda")
    moving = time_in_graph(lambda: move_bytes(source, destination))
    return max(moving, flops / matmul_flops_per_us(in_fp8) if flops else 0)
