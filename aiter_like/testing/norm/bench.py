"""Rows for the norms."""

from functools import partial

import torch
from torch import Tensor

import aiter_like
from aiter_like.bench.harness import Peer, Row, Workload
from aiter_like.bench.peers import flashinfer
from aiter_like.compat.aiter.ops.rmsnorm import rmsnorm_quant as aiter_rmsnorm_quant
from aiter_like.testing import assert_rounded_alike, assert_same_bits
from aiter_like.testing.norm import reference
from aiter_like.testing.quantize.reference import quantize
from aiter_like.testing.reference import cast

FP8 = torch.float8_e4m3fn


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def rmsnorm(tokens: int, width: int) -> Workload:
    x, weight, out = _normal(tokens, width), _normal(width), _normal(tokens, width)
    run = partial(aiter_like.rmsnorm, x, weight, 1e-6, out)
    in_torch = partial(torch.rms_norm, x, (width,), weight, 1e-6)
    return Workload(
        run=run,
        check=lambda: assert_rounded_alike(run(), reference.rmsnorm(x, weight).to(x.dtype)),
        bytes_read=x.nbytes + weight.nbytes,
        bytes_written=out.nbytes,
        peers=(flashinfer("rmsnorm", *run.args), Peer("torch", "torch", lambda: in_torch)),
    )


def addnorm(tokens: int, width: int) -> Workload:
    x, residual, weight = _normal(tokens, width), _normal(tokens, width), _normal(width)
    run = partial(aiter_like.fused_add_rmsnorm, x, residual, weight)

    def check() -> None:
        total, normed = x + residual, reference.rmsnorm(x, weight, residual=residual)
        run()
        assert_same_bits(residual, total)
        assert_rounded_alike(x, normed.to(x.dtype))

    peers = (flashinfer("fused_add_rmsnorm", *run.args),)
    return Workload(run, check, 2 * x.nbytes + weight.nbytes, 2 * x.nbytes, peers=peers)


def quantized(tokens: int, width: int, *, adds: bool = False) -> Workload:
    x, weight = _normal(tokens, width), _normal(width)
    residual = _normal(tokens, width) if adds else None
    out, scale = torch.empty_like(x, dtype=FP8), torch.full((1,), 0.25, device="cuda")
    name = "fused_add_rmsnorm_quant" if adds else "rmsnorm_quant"
    arguments = (out, x, *([residual] * adds), weight, scale)
    run = partial(getattr(aiter_like, name), *arguments)

    def check() -> None:
        expected = cast(reference.rmsnorm(x, weight, residual=residual) / scale, FP8)
        run()
        assert_rounded_alike(out, expected)

    read, written = (1 + adds) * x.nbytes, out.nbytes + adds * x.nbytes
    return Workload(run, check, read, written, peers=(flashinfer(name, *arguments),))


def dynamic(tokens: int, width: int, group_size: int) -> Workload:
    x, weight = _normal(tokens, width), _normal(width)
    out = torch.empty_like(x, dtype=FP8)
    scales = torch.empty(tokens, width // (group_size or width), device="cuda")
    run = partial(aiter_rmsnorm_quant, out, x, scales, weight, 1e-6, group_size)

    def check() -> None:
        run()
        codes, factors = quantize(reference.rmsnorm(x, weight), FP8, group_size or width, 0, False)
        torch.testing.assert_close(scales, factors, rtol=1e-5, atol=0)
        assert_rounded_alike(out, codes)

    return Workload(run, check, x.nbytes, out.nbytes + scales.nbytes)


def layernorm(tokens: int, width: int) -> Workload:
    x, gamma, beta = _normal(tokens, width), _normal(width).float(), _normal(width).float()
    run = partial(aiter_like.layernorm, x, gamma, beta, out=torch.empty_like(x))
    return Workload(
        run=run,
        check=lambda: assert_rounded_alike(run(), reference.layernorm(x, gamma, beta).to(x.dtype)),
        bytes_read=x.nbytes,
        bytes_written=x.nbytes,
        peers=(flashinfer("layernorm", *run.args),),
    )


ROWS = [
    Row("rmsnorm-1x7168", partial(rmsnorm, 1, 7168), 3.0, time_host=True),
    Row("rmsnorm-128x7168", partial(rmsnorm, 128, 7168), 4.2),
    Row("rmsnorm-8192x7168", partial(rmsnorm, 8192, 7168), 88),
    Row("rmsnorm-8192x4096", partial(rmsnorm, 8192, 4096), 53),
    Row("rmsnorm-131072x128", partial(rmsnorm, 131072, 128), 32),
    Row("rmsnorm-2048x65536", partial(rmsnorm, 2048, 65536)),
    Row("addnorm-128x7168", partial(addnorm, 128, 7168), 5.8, time_host=True),
    Row("addnorm-8192x7168", partial(addnorm, 8192, 7168), 162),
    Row("rmsnorm-fp8-16384x8192", partial(quantized, 16384, 8192)),
    Row("addnorm-fp8-8192x8192", partial(quantized, 8192, 8192, adds=True)),
    Row("rmsnorm-row-scales-16384x8192", partial(dynamic, 16384, 8192, 0)),
    Row("rmsnorm-group-scales-16384x8192", partial(dynamic, 16384, 8192, 128)),
    Row("layernorm-16384x8192", partial(layernorm, 16384, 8192)),
]
