"""What each cache format costs in accuracy on a real model's keys and values.

    python -m aiter_like.testing.quantize.accuracy

It prints the table of docs/ops/cache-formats.md, from the torch encoders that the writers must
equal.
"""

from collections.abc import Callable
from functools import partial

import numpy
import torch
from torch import Tensor

from aiter_like.testing import relative_error
from aiter_like.testing.attention.long_context import SAMPLE
from aiter_like.testing.formats import E4M3, dequantize, quantize_mxfp4, quantize_nvfp4
from aiter_like.testing.quantize.reference import quantize

Encoder = Callable[[Tensor], tuple[Tensor, Tensor]]


def _cast(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return x.to(dtype), torch.ones(len(x), 1)


def _in_groups(dtype: torch.dtype, size: int, is_power_of_two: bool) -> Encoder:
    return lambda x: quantize(x, dtype, size, 1e-4, is_power_of_two)


FORMATS: dict[str, tuple[float, Encoder]] = {  # with the bits of a value, at a head of 128
    "bf16": (16, partial(_cast, dtype=torch.bfloat16)),
    "e4m3, with a scale of 1": (8, partial(_cast, dtype=E4M3)),
    "e5m2, with a scale of 1": (8, partial(_cast, dtype=torch.float8_e5m2)),
    '`"fp8_per_token_head"` in e4m3': (8.25, _in_groups(E4M3, 64, False)),
    '`"fp8_per_token_head"` in int8': (8.25, _in_groups(torch.int8, 64, False)),
    '`"flashmla_v41"`': (8.25, _in_groups(E4M3, 32, True)),
    '`"nvfp4"`, `"flashmla_v41_fp4"`': (4.5, quantize_nvfp4),
    '`"flashmla_v32_fp4"`': (4.5, partial(quantize_nvfp4, rounds_up=True)),
    '`"mxfp4"`, the indexer\'s MXFP4': (4.25, quantize_mxfp4),
}


def table() -> str:
    with numpy.load(SAMPLE) as saved:
        q, k, v = (torch.from_numpy(saved[name]).double() for name in "qkv")
    last_keys = len(k) - 64 + torch.arange(len(q)) // (len(q) // 64)  # the last 64 tokens' heads
    is_seen = torch.arange(len(k)) <= last_keys[:, None]

    def attend(keys: Tensor, values: Tensor) -> Tensor:
        return (q @ keys.T / k.shape[1] ** 0.5).where(is_seen, -torch.inf).softmax(-1) @ values

    lines = [
        "| Format | Bits a value | Keys | Values | Attention's output |",
        "|---|--:|--:|--:|--:|",
    ]
    for name, (bits, encode) in FORMATS.items():
        keys, values = (dequantize(*encode(x)) for x in (k, v))
        pairs = (keys, k), (values, v), (attend(keys, values), attend(k, v))
        errors = " | ".join(f"{relative_error(*pair):.1%}" for pair in pairs)
        lines.append(f"| {name} | {bits} | {errors} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
