"""`flashinfer.prefill`. lse is in base 2."""

from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor

from aiter_like.compat._requests import even_indptr
from aiter_like.compat._unsupported import refuse_unless_none
from aiter_like.compat.flashinfer._attention import (
    DataType,
    Masks,
    PagedCache,
    Scoring,
    Shape,
    Wrapper,
    attend,
    forbids_splits,
    group_scales,
    new_output,
    paged_indices,
    require_output_dtype,
    token_major,
    width_of,
)
from aiter_like.compat.flashinfer._masks import checked_mask
from aiter_like.ops.attention.gqa import Scale, ragged_attention

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
]


def _require_query_lengths(op: str, seq_lens_q: Tensor | None, qo_indptr: Tensor) -> None:
    if seq_lens_q is not None and seq_lens_q.flatten().tolist() != qo_indptr.diff().tolist():
        raise NotImplementedError(f"{op}: seq_lens_q must be None, or equal qo_indptr.diff()")


def _product(a: Scale, b: Scale) -> Scale:
    return b if a is None else a if b is None else a * b


# fmt: off
def single_prefill_with_kv_cache(
    q: Tensor, k: Tensor, v: Tensor, scale_q: Tensor | None = None, scale_k: Tensor | None = None,
    scale_v: Tensor | None = None, o_dtype: torch.dtype | None = None,
    custom_mask: Tensor | None = None, packed_custom_mask: Tensor | None = None,
    causal: bool = False, kv_layout: str = "NHD", pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False, sm_scale: float | None = None, window_left: int = -1,
    logits_soft_cap: float | None = None, rope_scale: float | None = None,
    rope_theta: float | None = None, backend: str = "auto", return_lse: bool = False,
    kv_cache_sf: PagedCache | None = None, k_scale: Scale = None, v_scale: Scale = None,
) -> Any:
    op = "single_prefill_with_kv_cache"
    require_output_dtype(op, "o_dtype", o_dtype or q.dtype, q.dtype, k.dtype)
    k, v = token_major(op, kv_layout, k, v)
    if q.shape[1] != k.shape[1]:
        refuse_unless_none(f"{op} with grouped heads", scale_q=scale_q)
    mask = checked_mask(op, custom_mask, packed_custom_mask, [(len(q), len(k))])
    if causal and mask is None and len(k) < len(q):
        raise ValueError(f"{op}: causal needs at least {len(q)} keys, got {len(k)}")
    scoring = Scoring(
        causal and mask is None, pos_encoding_mode, window_left, logits_soft_cap, sm_scale,
        rope_scale, rope_theta,
    )
    return attend(
        op, ragged_attention, q, scoring, k=k, v=v, qo_indptr=even_indptr(1, len(q), q.device),
        kv_indptr=even_indptr(1, len(k), q.device), mask=mask, q_scale=scale_q,
        k_scale=_product(scale_k, k_scale), v_scale=_product(scale_v, v_scale),
        out=new_output(q, width_of(v), o_dtype or q.dtype), return_lse=return_lse,
        **group_scales(op, kv_layout, k, kv_cache_sf),
    )


single_prefill_with_kv_cache_return_lse = partial(single_prefill_with_kv_cache, return_lse=True)


class BatchPrefillWithPagedKVCacheWrapper(Wrapper):
    def __init__(
        self, float_workspace_buffer: Tensor, kv_layout: str = "NHD", use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None, paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None, custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None, backend: str = "auto", jit_args: object = None,
        jit_kwargs: object = None, variant_owns_mask: bool = False,
        max_total_num_rows: int | None = None, *, batch_invariant: bool = False,
    ) -> None:
        refuse_unless_none(
            type(self).__name__, jit_args=jit_args, jit_kwargs=jit_kwargs,
            variant_owns_mask=variant_owns_mask or None,
        )
        super().__init__(
            float_workspace_buffer, kv_layout, use_cuda_graph, custom_mask_buf, mask_indptr_buf,
            backend, batch_invariant, max_total_num_rows, qo_indptr=qo_indptr_buf,
            kv_indptr=paged_kv_indptr_buf, page_table=paged_kv_indices_buf,
            last_page_len=paged_kv_last_page_len_buf,
        )

    def plan(
        self, qo_indptr: Tensor, paged_kv_indptr: Tensor, paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor, num_qo_heads: int, num_kv_heads: int, head_dim_qk: int,
        page_size: int, head_dim_vo: int | None = None, custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None, causal: bool = False,
        pos_encoding_mode: str = "NONE", use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None, window_left: int = -1, logits_soft_cap: float | None = None,
        rope_scale: float | None = None, rope_theta: float | None = None,
        q_data_type: DataType = "float16", kv_data_type: DataType = None,
        o_data_type: DataType = None, non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None, token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: object = None, seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None, block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None, max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None, disable_split_kv: bool = False,
        uniform_q_len: int | None = None, use_token_head_sf: bool = False, *,
        v_sf_swizzled: bool = False, has_sinks: bool | None = None,
    ) -> None:
        op = f"{self._name}.plan"
        refuse_unless_none(op, v_sf_swizzled=v_sf_swizzled or None)
        _require_query_lengths(op, seq_lens_q, qo_indptr)
        self._plan(
            paged_indices(
                op, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, page_size,
                seq_lens, block_tables,
            ),
            int(qo_indptr[-1]),
            Shape(num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo or head_dim_qk, page_size),
            Scoring(
                causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale,
                rope_theta,
            ),
            (q_data_type, kv_data_type, o_data_type), non_blocking,
            forbids_splits(fixed_split_size, disable_split_kv),
            Masks(
                custom_mask, packed_custom_mask, prefix_len_ptr, token_pos_in_items_ptr,
                token_pos_in_items_len,
            ),
            use_token_head_sf,
        )

    def run(
        self, q: Tensor, paged_kv_cache: PagedCache, *, q_scale: Scale = None,
        k_scale: Scale = None, v_scale: Scale = None, out: Tensor | None = None,
        lse: Tensor | None = None, return_lse: bool = False, lse_base: str = "log2",
        lse_layout: str = "NH", enable_pdl: bool | None = None,
        window_left: int | None = None, sinks: Tensor | None = None,
        kv_cache_sf: PagedCache | None = None, skip_softmax_threshold_scale_factor: object = None,
        use_fp16_softmax: object = None, uses_spcompress: object = None,
    ) -> Any:
        refuse_unless_none(
            f"{self._name}.run", uses_spcompress=uses_spcompress or None,
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
        )
        return self._run_paged(
            q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, out=out, lse=lse,
            return_lse=return_lse, lse_base=lse_base, lse_layout=lse_layout,
            window_left=window_left, sinks=sinks, kv_cache_sf=kv_cache_sf,
        )

    def forward(
        self, q: Tensor, paged_kv_cache: PagedCache, causal: bool = False,
        pos_encoding_mode: str = "NONE", use_fp16_qk_reduction: bool = False, k_scale: Scale = None,
        v_scale: Scale = None, window_left: int = -1, logits_soft_cap: float | None = None,
        sm_scale: float | None = None, rope_scale: float | None = None,
        rope_theta: float | None = None, *, return_lse: bool = False,
    ) -> Any:
        self._scoring = Scoring(
            causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale,
            rope_theta,
        )
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)
    forward_return_lse = partialmethod(forward, return_lse=True)


class BatchPrefillWithRaggedKVCacheWrapper(Wrapper):
    def __init__(
        self, float_workspace_buffer: Tensor, kv_layout: str = "NHD", use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None, kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None, mask_indptr_buf: Tensor | None = None,
        backend: str = "auto", jit_args: object = None, jit_kwargs: object = None,
        variant_owns_mask: bool = False, *, batch_invariant: bool = False,
    ) -> None:
        refuse_unless_none(
            type(self).__name__, jit_args=jit_args, jit_kwargs=jit_kwargs,
            variant_owns_mask=variant_owns_mask or None,
        )
        super().__init__(
            float_workspace_buffer, kv_layout, use_cuda_graph, custom_mask_buf, mask_indptr_buf,
            backend, batch_invariant, qo_indptr=qo_indptr_buf, kv_indptr=kv_indptr_buf,
        )

    def plan(
        self, qo_indptr: Tensor, kv_indptr: Tensor, num_qo_heads: int, num_kv_heads: int,
        head_dim_qk: int, head_dim_vo: int | None = None, custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None, causal: bool = False,
        pos_encoding_mode: str = "NONE", use_fp16_qk_reduction: bool = False, window_left: int = -1,
        logits_soft_cap: float | None = None, sm_scale: float | None = None,
        rope_scale: float | None = None, rope_theta: float | None = None,
        q_data_type: DataType = "float16", kv_data_type: DataType = None,
        o_data_type: DataType = None, non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None, token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: object = None, fixed_split_size: int | None = None,
        disable_split_kv: bool = False, seq_lens: object = None, seq_lens_q: Tensor | None = None,
        max_token_per_sequence: int | None = None, max_sequence_kv: int | None = None,
        v_indptr: object = None, o_indptr: object = None, qo_indptr_cpu: Tensor | None = None,
        kv_indptr_cpu: Tensor | None = None, uniform_q_len: int | None = None,
        use_token_head_sf: bool = False, *, has_sinks: bool | None = None,
    ) -> None:
        op = f"{self._name}.plan"
        refuse_unless_none(op, seq_lens=seq_lens, v_indptr=v_indptr, o_indptr=o_indptr)
        _require_query_lengths(op, seq_lens_q, qo_indptr)
        scoring = Scoring(
            causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale,
            rope_theta,
        )
        self._plan(
            {"qo_indptr": qo_indptr, "kv_indptr": kv_indptr[: len(qo_indptr)]},
            int((qo_indptr if qo_indptr_cpu is None else qo_indptr_cpu)[-1]),
            Shape(num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo or head_dim_qk, None),
            scoring, (q_data_type, kv_data_type, o_data_type), non_blocking,
            forbids_splits(fixed_split_size, disable_split_kv),
            Masks(
                custom_mask, packed_custom_mask, prefix_len_ptr, token_pos_in_items_ptr,
                token_pos_in_items_len,
            ),
            use_token_head_sf,
        )

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, *, q_scale: Scale = None, k_scale: Scale = None,
        v_scale: Scale = None, o_scale: object = None, out: Tensor | None = None,
        lse: Tensor | None = None, return_lse: bool = False, lse_base: str = "log2",
        lse_layout: str = "NH", enable_pdl: bool | None = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Any:
        refuse_unless_none(f"{self._name}.run", o_scale=o_scale)
        return self._run(
            ragged_attention, q, {"k": k, "v": v}, q_scale=q_scale, k_scale=k_scale,
            v_scale=v_scale, out=out, lse=lse, return_lse=return_lse, lse_base=lse_base,
            lse_layout=lse_layout, kv_cache_sf=kv_cache_sf,
        )

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool = False,
        pos_encoding_mode: str = "NONE", use_fp16_qk_reduction: bool = False, window_left: int = -1,
        logits_soft_cap: float | None = None, sm_scale: float | None = None,
        rope_scale: float | None = None, rope_theta: float | None = None, *,
        return_lse: bool = False,
    ) -> Any:
        self._scoring = Scoring(
            causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale,
            rope_theta,
        )
        return self.run(q, k, v, return_lse=return_lse)

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)
    forward_return_lse = partialmethod(forward, return_lse=True)
# fmt: on
