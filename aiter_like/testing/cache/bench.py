"""Rows for the cache ops."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import aiter_like
from aiter_like.bench.harness import Peer, Row, Workload
from aiter_like.bench.timing import Work
from aiter_like.testing import assert_same_bits
from aiter_like.testing.cache import reference
from aiter_like.testing.cache.cases import (
    Arguments,
    format_of,
    fused_arguments,
    run_and_check_fused,
)
from aiter_like.testing.formats import FP4
from aiter_like.testing.reference import cast, rms_norm, rotate

FP8 = torch.float8_e4m3fn
_MXFP4: Arguments = {"cache_dtype": FP4, "group_size": 32}


def _compiled_fused(a: Arguments) -> Work:
    """No other library has this op on NVIDIA. This is torch.compile of a variant that moves the
    same bytes but writes dense outputs, with no paging and no padding."""

    def quantized(x: Tensor) -> tuple[Tensor, Tensor]:
        groups = x.unflatten(-1, (-1, a["group_size"]))
        exponent = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-8) / 448).log2().ceil()
        return cast(groups / exponent.exp2(), FP8), (exponent + 127).to(torch.uint8)

    def step(q_nope: Tensor, q_pe: Tensor, kv_c: Tensor, k_pe: Tensor) -> tuple[object, ...]:
        angles = a["cos_cache"][a["positions"]], a["sin_cache"][a["positions"]]
        q = rms_norm(q_nope, a["q_weight"], a["eps"])
        return (
            quantized(q) if a["q_out"].itemsize == 1 else q.to(q_nope.dtype),
            quantized(rms_norm(kv_c, a["k_weight"], a["eps"])),
            *(rotate(pe, *angles, a["is_neox"]).to(pe.dtype) for pe in (q_pe, k_pe)),
        )

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=False)
    return partial(compiled, a["q_nope"], a["q_pe"], a["kv_c"], a["k_pe"])


def fused(tokens: int, heads: int, **options: Any) -> Workload:
    a = fused_arguments("cuda", tokens=tokens, heads=heads, **options)
    values = [value for name, value in a.items() if name != "k_pe_cache"]
    latent, rope = 512, 64 * 2
    row_bytes = {torch.bfloat16: latent * 2, FP8: latent + latent // 64, FP4: 272}
    q_row, k_row = row_bytes[a["q_out"].dtype], row_bytes[a["kv_cache"].dtype]
    peer = Peer("torch.compile", "triton", partial(_compiled_fused, a))
    return Workload(
        run=partial(aiter_like.fused_qk_norm_rope_group_quant_concat_and_cache_mla, *values),
        check=partial(run_and_check_fused, a),
        bytes_read=tokens * (heads + 1) * (latent * 2 + rope),
        bytes_written=tokens * (heads * (q_row + rope) + k_row + rope),
        peers=() if a["kv_cache"].dtype == FP4 else (peer,),
    )


def gather(tokens: int, **options: Any) -> Workload:
    a = fused_arguments("cuda", tokens=tokens, heads=1, **options)
    aiter_like.fused_qk_norm_rope_group_quant_concat_and_cache_mla(**a)
    inputs = a["kv_cache"], a["slot_mapping"]
    run = partial(
        aiter_like.dequantize_mla_cache, *inputs, **format_of(a), out=torch.empty_like(a["kv_c"])
    )
    return Workload(
        run=run,
        check=lambda: assert_same_bits(run(), reference.dequantize_mla_cache(*inputs)),
        bytes_read=tokens * (272 if a["kv_cache"].dtype == FP4 else 520),
        bytes_written=tokens * 1024,
    )


ROWS = [
    Row("fused-1x128", partial(fused, 1, 128), 3.2, time_host=True),
    Row("fused-128x16", partial(fused, 128, 16), 4.8),
    Row("fused-128x128", partial(fused, 128, 128), 19),
    Row("fused-4096x16", partial(fused, 4096, 16), 60),
    Row("fused-4096x128", partial(fused, 4096, 128), 420),
    Row("fused-4096x128-fp8q", partial(fused, 4096, 128, q_dtype=FP8)),
    Row("fused-4096x128-mxfp4", partial(fused, 4096, 128, q_dtype=FP4, **_MXFP4)),
    Row("dequantize-262144", partial(gather, 262144)),
    Row("dequantize-mxfp4-262144", partial(gather, 262144, **_MXFP4)),
]
