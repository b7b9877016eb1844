"""Inputs for MLA attention, and its comparison with the reference."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import aiter_like
from aiter_like.jit.target import target_for
from aiter_like.testing.formats import FP4, quantize_mxfp4, quantize_nvfp4
from aiter_like.testing.mla import reference
from aiter_like.testing.reference import cast, e8m0_scale, group_quantize, raw

Arguments = dict[str, Any]

# How each input is quantised: with one scale, or with scales of some type on groups of some width.
Scaling = tuple[torch.dtype, str, int]
MXFP4, NVFP4 = (FP4, "e8m0", 32), (FP4, "e4m3", 16)


def quantized(values: Tensor, scaling: Scaling | None) -> tuple[Tensor, Tensor | None]:
    if scaling is None:
        return values, None
    dtype, kind, group_size = scaling
    if dtype == FP4:
        return quantize_mxfp4(values) if scaling == MXFP4 else quantize_nvfp4(values)
    if kind == "static":
        return cast(values.float() * 32, dtype), values.new_full((1,), 1 / 32, dtype=torch.float32)
    rounded, scales = group_quantize(values, dtype, group_size)
    return rounded, scales.view(torch.float8_e8m0fnu) if kind == "e8m0" else e8m0_scale(scales)


def spoil(tensor: Tensor | None, where: Tensor) -> None:
    """Fills the rows that a [pages, page_size] mask picks with NaN."""
    if tensor is not None and tensor.dim() >= 3:
        is_fnuz = tensor.dtype == torch.float8_e4m3fnuz
        raw(tensor)[where] = 0x80 if is_fnuz else 0xFF if tensor.itemsize == 1 else -1


def mla_arguments(
    device: torch.device | str,
    kv_lens: Sequence[int],
    q_lens: Sequence[int] | None = None,
    *,
    heads: int = 16,
    latent_dim: int = 512,
    rope_dim: int = 64,
    page_size: int = 16,
    dtype: torch.dtype = torch.bfloat16,
    index_dtype: torch.dtype = torch.int32,
    flat: bool = False,
    cache_scaling: Scaling | None = None,
    q_scaling: Scaling | None = None,
    **options: Any,
) -> Arguments:
    """Views of packed tensors, with shuffled pages and NaN in every row that no request holds."""
    tokens = len(kv_lens) if q_lens is None else sum(q_lens)
    counts = [-(-length // page_size) for length in kv_lens]
    pages = torch.randperm(sum(counts) + 2)[: sum(counts)]
    table = torch.full((len(kv_lens), max(counts, default=0) + 1), -1)
    table[torch.arange(table.shape[1]) < torch.tensor(counts)[:, None]] = pages
    held = torch.tensor(kv_lens)[:, None] - torch.arange(table.shape[1]) * page_size
    unused = torch.ones(len(pages) + 2, page_size, dtype=torch.bool)
    unused[pages] = torch.arange(page_size) >= held[table >= 0][:, None]

    def parts(*shape: int, scaling: Scaling | None) -> tuple[Any, ...]:
        packed = torch.randn(*shape, latent_dim + rope_dim, dtype=dtype, device=device)
        latent, rope = packed.split([latent_dim, rope_dim], -1)
        rope_scaling = scaling if scaling and scaling[1] == "static" else None
        return *quantized(latent, scaling), *(
            quantized(rope, rope_scaling) if rope_dim else [None] * 2
        )

    def indices(values: Any) -> Tensor:
        return torch.as_tensor(values).to(device, index_dtype)

    q_nope, q_scale, q_pe, _ = parts(tokens, heads, scaling=q_scaling)
    cache = ckv, ckv_scale, kpe, kpe_scale = parts(*unused.shape, scaling=cache_scaling)
    for tensor in cache:
        spoil(tensor, unused.to(device))
    return {
        "q_nope": q_nope,
        "q_pe": q_pe,
        "ckv_cache": ckv,
        "kpe_cache": kpe,
        "page_table": indices(pages if flat else table),
        "kv_lens": indices(kv_lens),
        "sm_scale": 192**-0.5,
        "qo_indptr": None if q_lens is None else indices([0, *accumulate(q_lens)]),
        "kv_indptr": indices([0, *accumulate(counts)]) if flat else None,
        "q_scale": q_scale,
        "ckv_scale": ckv_scale,
        "kpe_scale": kpe_scale,
        **options,
    }


def fp8_score_error(q: Tensor, k: Tensor, scale: float) -> float:
    """What a score may lose to fp8 matrix instructions, whose sums keep about 14 bits."""
    q_norm, k_norm = (x.float().nan_to_num().norm(dim=-1).flatten() for x in (q, k))
    return 2**-12 * scale * float(q_norm.max() * k_norm.max()) if q.numel() and k.numel() else 0


def assert_attention_matches(
    actual: Sequence[Tensor], expected: Sequence[Tensor], score_error: float = 0
) -> None:
    """Each is (out, lse). A row's error may be one step of the output's dtype, relative to the row:
    half for rounding the output, and half for rounding the softmax weights. `score_error` is for
    fp8 products only."""
    (out, lse), (expected_out, expected_lse) = actual, expected
    assert out.shape == expected_out.shape, f"{out.shape} is not {expected_out.shape}"
    error = (out.double() - expected_out).norm(dim=-1)
    wrong = ~(
        error <= (torch.finfo(out.dtype).eps + score_error) * expected_out.norm(dim=-1) + 1e-6
    )
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} rows are wrong, the first at "
        f"{wrong.nonzero()[0].tolist()}, by {error[wrong][0]:.3g}"
    )
    torch.testing.assert_close(lse.double(), expected_lse, rtol=2e-5, atol=1e-4 + score_error)


def expected_mla(arguments: Arguments) -> tuple[Tensor, Tensor]:
    unrelated = ("plan", "batch_invariant", "out")
    return reference.mla_attention(**{k: v for k, v in arguments.items() if k not in unrelated})


def mla_score_error(a: Arguments) -> float:
    """0 unless the scores may be fp8 products: of queries with one scale, and a cache of their
    format that has single scales too, or on Hopper is the fused op's."""
    fields = q_nope, q_pe, ckv, kpe = a["q_nope"], a["q_pe"], a["ckv_cache"], a["kpe_cache"]
    if q_nope.itemsize > 1 or q_nope.dtype != ckv.dtype or getattr(a["q_scale"], "ndim", 0) >= 3:
        return 0
    if getattr(a["ckv_scale"], "ndim", 0) >= 3:
        if a["ckv_scale"].itemsize > 1 or target_for(ckv.device).arch != "sm90a":
            return 0
    elif any(
        field is not None and field.shape[-1] and field.dtype != ckv.dtype for field in fields
    ):
        return 0
    q = reference.whole_rows(q_nope, q_pe, a["q_scale"], a["q_scale"], (slice(None),))
    table = a["page_table"]
    some_pages = (table[(table >= 0) & (table < len(ckv))][:1024].long(),)
    k = reference.whole_rows(ckv, kpe, a["ckv_scale"], a.get("kpe_scale"), some_pages)
    # The sums are cut off toward zero at each step, and a row has more steps than a head of 128.
    return fp8_score_error(q, k, a["sm_scale"]) * max(q.shape[-1] / 128, 1) ** 0.5


def run_and_check_mla(arguments: Arguments) -> tuple[Tensor, Tensor]:
    result: tuple[Tensor, Tensor] = aiter_like.mla_attention(**arguments, return_lse=True)
    aiter_like.synchronize()
    assert_attention_matches(result, expected_mla(arguments), mla_score_error(arguments))
    return result


def plan_for(arguments: Arguments) -> aiter_like.AttentionPlan:
    tokens, heads, _ = arguments["q_nope"].shape
    names = "qo_indptr", "causal", "window_left", "window_right", "batch_invariant"
    shared = {name: arguments[name] for name in names if name in arguments}
    return aiter_like.plan_attention(
        arguments["kv_lens"], num_tokens=tokens, num_heads=heads, **shared
    )
