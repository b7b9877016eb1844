"""`flashinfer.decode`. lse is in base 2."""

from functools import partialmethod
from typing import Any

import torch
from torch import Tensor

from aiter_like.compat._requests import even_indptr
from aiter_like.compat._unsupported import refuse_unless_default, refuse_unless_none
from aiter_like.compat.flashinfer._attention import (
    DataType,
    PagedCache,
    Scoring,
    Shape,
    Wrapper,
    as_dtype,
    attend,
    forbids_splits,
    output_dtype,
    paged_indices,
    token_major,
)
from aiter_like.ops.attention.gqa import Scale, ragged_attention
from aiter_like.ops.attention.plan import AttentionPlan, plan_attention

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "single_decode_with_kv_cache",
]


# fmt: off
def single_decode_with_kv_cache(
    q: Tensor, k: Tensor, v: Tensor, kv_layout: str = "NHD", pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False, q_scale: Scale = None, k_scale: Scale = None,
    v_scale: Scale = None, window_left: int = -1, logits_soft_cap: float | None = None,
    sm_scale: float | None = None, rope_scale: float | None = None, rope_theta: float | None = None,
    return_lse: bool = False,
) -> Any:
    op = "single_decode_with_kv_cache"
    refuse_unless_default(op, q_dtype=(q.dtype, output_dtype(q.dtype)))
    k, v = token_major(op, kv_layout, k, v)
    scoring = Scoring(
        True, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
    )
    result = attend(
        op, ragged_attention, q[None], scoring, k=k, v=v, qo_indptr=even_indptr(1, 1, q.device),
        kv_indptr=even_indptr(1, len(k), q.device), q_scale=q_scale, k_scale=k_scale,
        v_scale=v_scale, return_lse=return_lse,
    )
    return (result[0][0], result[1][0]) if return_lse else result[0]


class BatchDecodeWithPagedKVCacheWrapper(Wrapper):
    def __init__(
        self, float_workspace_buffer: Tensor, kv_layout: str = "NHD", use_cuda_graph: bool = False,
        use_tensor_cores: bool = False, paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None, backend: str = "auto",
        jit_args: object = None,
    ) -> None:
        refuse_unless_none(type(self).__name__, jit_args=jit_args)
        super().__init__(
            float_workspace_buffer, kv_layout, use_cuda_graph, None, None,
            kv_indptr=paged_kv_indptr_buffer, page_table=paged_kv_indices_buffer,
            last_page_len=paged_kv_last_page_len_buffer,
        )
        self.use_tensor_cores = use_tensor_cores
        self._schedule: AttentionPlan | None = None

    def plan(
        self, indptr: Tensor, indices: Tensor, last_page_len: Tensor, num_qo_heads: int,
        num_kv_heads: int, head_dim: int, page_size: int, pos_encoding_mode: str = "NONE",
        window_left: int = -1, logits_soft_cap: float | None = None,
        q_data_type: DataType = None, kv_data_type: DataType = None, o_data_type: DataType = None,
        data_type: DataType = None, sm_scale: float | None = None, rope_scale: float | None = None,
        rope_theta: float | None = None, non_blocking: bool = True, block_tables: object = None,
        seq_lens: Tensor | None = None, fixed_split_size: int | None = None,
        disable_split_kv: bool = False, q_len_per_req: int = 1, *, window_right: int = 0,
    ) -> None:
        op = f"{self._name}.plan"
        refuse_unless_none(op, block_tables=block_tables, window_right=window_right or None)
        if q_len_per_req < 1:
            raise ValueError(f"{op}: q_len_per_req must be at least 1, got {q_len_per_req}")
        if q_data_type is None:  # an fp8 `data_type` is the cache's alone
            q_data_type = "bfloat16" if as_dtype(data_type) == torch.bfloat16 else "float16"
        qo_indptr = even_indptr(len(indptr) - 1, q_len_per_req, indptr.device)
        self._plan(
            paged_indices(op, qo_indptr, indptr, indices, last_page_len, page_size, seq_lens),
            (len(indptr) - 1) * q_len_per_req,
            Shape(num_qo_heads, num_kv_heads, head_dim, head_dim, page_size),
            Scoring(
                True, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale,
                rope_theta,
            ),
            (q_data_type, kv_data_type or data_type, o_data_type),
            non_blocking, forbids_splits(fixed_split_size, disable_split_kv),
        )
        self._q_len: int = q_len_per_req
        # Decode is short, so its layers share a schedule, unless buffers may change beneath it.
        if not self.is_cuda_graph_enabled:
            kept, self._scheduled_window = self._arguments, window_left
            self._schedule = plan_attention(
                kept["kv_lens"], num_tokens=self._tokens, num_heads=num_qo_heads,
                num_kv_heads=num_kv_heads, head_dim=head_dim, dtype=as_dtype(q_data_type),
                qo_indptr=kept["qo_indptr"], window_left=window_left,
                batch_invariant=kept["batch_invariant"],
            )

    def run(
        self, q: Tensor, paged_kv_cache: PagedCache, *, q_scale: Scale = None,
        k_scale: Scale = None, v_scale: Scale = None, out: Tensor | None = None,
        lse: Tensor | None = None, return_lse: bool = False, enable_pdl: bool | None = None,
        window_left: int | None = None, sinks: Tensor | None = None,
        q_len_per_req: int | None = None, skip_softmax_threshold_scale_factor: object = None,
        kv_cache_sf: object = None,
    ) -> Any:
        op = f"{self._name}.run"
        refuse_unless_none(
            op, skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
            kv_cache_sf=kv_cache_sf,
        )
        if self._planned and q_len_per_req not in (None, self._q_len):
            raise ValueError(f"{op}: the plan has q_len_per_req={self._q_len}, got {q_len_per_req}")
        is_scheduled = self._schedule and self._scheduled_window == self._scoring.window_left
        return self._run_paged(
            q, paged_kv_cache, plan=self._schedule if is_scheduled else None,
            window_left=window_left, sinks=sinks, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale,
            out=out, lse=lse, return_lse=return_lse,
        )

    def forward(
        self, q: Tensor, paged_kv_cache: PagedCache, pos_encoding_mode: str = "NONE",
        q_scale: Scale = None, k_scale: Scale = None, v_scale: Scale = None, window_left: int = -1,
        logits_soft_cap: float | None = None, sm_scale: float | None = None,
        rope_scale: float | None = None, rope_theta: float | None = None, *,
        return_lse: bool = False,
    ) -> Any:
        self._scoring = Scoring(
            True, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        return self.run(
            q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale,
            return_lse=return_lse,
        )

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)
    forward_return_lse = partialmethod(forward, return_lse=True)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    def __init__(
        self, workspace_buffer: Tensor, indptr_buffer: Tensor, indices_buffer: Tensor,
        last_page_len_buffer: Tensor, kv_layout: str = "NHD", use_tensor_cores: bool = False,
    ) -> None:
        super().__init__(
            workspace_buffer, kv_layout, True, use_tensor_cores, indptr_buffer, indices_buffer,
            last_page_len_buffer,
        )
# fmt: on
