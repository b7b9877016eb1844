"""Norms, RoPE and the cache write in one launch. docs/ops/rope.md has the limits."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from aiter_like.jit.decorator import compile_ops
from aiter_like.ops.checks import checked_shape
from aiter_like.ops.kv_cache.formats import bytes_are_fnuz
from aiter_like.ops.rope import mrope_pairs


@compile_ops(
    "rope",
    mutates=("key_cache", "value_cache", "q_out", "k_out", "q_out_fp8"),
    in_place=[("q_out", "q"), ("k_out", "k")],
)
def _fused_qk_norm_rope_and_cache(
    q: Tensor, k: Tensor, v: Tensor | None, key_cache: Tensor | None, value_cache: Tensor | None,
    slot_mapping: Tensor | None, positions: Tensor, cos_sin_cache: Tensor, q_weight: Tensor | None,
    k_weight: Tensor | None, eps: float, v_norm: bool, is_neox: bool, time_pairs: int,
    height_pairs: int, width_pairs: int, mrope_interleaved: bool, kv_cache_dtype: str,
    bytes_are_fnuz: bool, k_scale: Tensor | None, v_scale: Tensor | None, q_out: Tensor | None,
    k_out: Tensor | None, q_out_fp8: Tensor | None, q_scale: Tensor | None,
) -> None: ...  # fmt: skip


def fused_qk_norm_rope_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    key_cache: Tensor | None,
    value_cache: Tensor | None,
    slot_mapping: Tensor | None,
    positions: Tensor,
    cos_sin_cache: Tensor,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    v_norm: bool = False,
    is_neox: bool = True,
    mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
    kv_cache_dtype: str = "auto",
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    q_out_fp8: Tensor | None = None,
    q_scale: Tensor | None = None,
) -> Tensor:
    """Normalises and rotates each head of GQA's queries and keys, and caches the keys and values.

    Returns `q_out`, or `q_out_fp8` if only that is given. Results are rounded to the inputs' dtype
    before any cast to fp8. A token with a negative slot, or with none, is only left out of the
    cache.

    q, k, v: [tokens, heads, d], [tokens, kv_heads, d] and [tokens, kv_heads, v_dim], bf16 or fp16,
        such as views of a packed QKV. Widths are multiples of 8 up to 512, and rows start at
        multiples of 8 elements.
    key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale: as in
        `reshape_and_cache_flash`. If the first three are None, nothing is cached.
    positions, cos_sin_cache, is_neox, mrope_section, mrope_interleaved: as in
        `apply_rope_with_cos_sin_cache`, with a rotary_dim that is a multiple of 16.
    q_weight, k_weight: [d], of the inputs' dtype or fp32. Without one, that side has no norm.
    v_norm: the cache gets the values' RMSNorm, with no weight.
    q_out, k_out: like `q` and `k`, and may be those themselves. Without `k_out`, only the cache
        gets the keys.
    q_out_fp8: like `q`, in any fp8 format. It gets the queries divided by `q_scale`.
    q_scale: fp32, one element or one for each KV head; None is 1.
    """
    op = "fused_qk_norm_rope_and_cache"
    if q_out is None and q_out_fp8 is None:
        shape = checked_shape(op, "q", q, 3)
        q_out = q.new_empty(shape)
    time, height, width = mrope_pairs(op, mrope_section)
    _fused_qk_norm_rope_and_cache(
        q, k, v, key_cache, value_cache, slot_mapping, positions, cos_sin_cache, q_weight, k_weight,
        eps, v_norm, is_neox, time, height, width, mrope_interleaved, kv_cache_dtype,
        bytes_are_fnuz(key_cache), k_scale, v_scale, q_out, k_out, q_out_fp8, q_scale,
    )  # fmt: skip
    return cast(Tensor, q_out_fp8) if q_out is None else q_out


@compile_ops("rope", mutates=("q_pe", "kv_c", "k_pe", "kv_cache"))
def _fused_mla_norm_rope_and_cache(
    q_pe: Tensor, kv_c: Tensor, k_pe: Tensor, kv_cache: Tensor | None, slot_mapping: Tensor | None,
    positions: Tensor, cos_sin_cache: Tensor, kv_weight: Tensor | None, eps: float, is_neox: bool,
    kv_cache_dtype: str, bytes_are_fnuz: bool, scale: Tensor | None,
) -> None: ...  # fmt: skip


def fused_mla_norm_rope_and_cache(
    q_pe: Tensor,
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor | None,
    slot_mapping: Tensor | None,
    positions: Tensor,
    cos_sin_cache: Tensor,
    *,
    kv_weight: Tensor | None = None,
    eps: float = 1e-6,
    is_neox: bool = True,
    kv_cache_dtype: str = "auto",
    scale: Tensor | None = None,
) -> None:
    """Normalises `kv_c` and rotates `q_pe` and `k_pe`, all **in place**, and caches the two keys.

    It has the limits of `fused_qk_norm_rope_and_cache`, and treats padding alike.

    q_pe, kv_c, k_pe: [tokens, heads, R], [tokens, (1,) D] and [tokens, (1,) R].
    kv_cache, slot_mapping, kv_cache_dtype, scale: as in `concat_and_cache_mla`. If the first two
        are None, nothing is cached.
    positions, cos_sin_cache: [tokens] and [max_positions, R], cosines then sines.
    kv_weight: [D]. Without it, `kv_c` has no norm.
    """
    _fused_mla_norm_rope_and_cache(
        q_pe, kv_c, k_pe, kv_cache, slot_mapping, positions, cos_sin_cache, kv_weight, eps, is_neox,
        kv_cache_dtype, bytes_are_fnuz(kv_cache), scale,
    )  # fmt: skip
