"""`flashinfer.decode`. lse is in base 2."""

from functools import partialmethod
from typing import Any

import torch
from torch import Tensor

from aiter_like.compat._requests import even_indptr
from aiter_like.compat._unsupported import refuse_unless_none
from aiter_like.compat.flashinfer._attention import (
    DataType,
    PagedCache,
    Scoring,
    Shape,
    Wrapper,
    as_dtype,
    attend,
    forbids_splits,
    new_output,
    paged_indices,
    token_major,
)
from aiter_like.ops.attention.gqa import Scale, ragged_attention

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "fast_decode_plan",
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
    k, v = token_major(op, kv_layout, k, v)
    scoring = Scoring(
        True, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
    )
    result = attend(
        op, ragged_attention, q[None], scoring, k=k, v=v, qo_indptr=even_indptr(1, 1, q.device),
        kv_indptr=even_indptr(1, len(k), q.device), q_scale=q_scale, k_scale=k_scale,
        v_scale=v_scale, out=new_output(q[None], v.shape[-1], q.dtype), return_lse=return_lse,
    )
    return (result[0][0], result[1][0]) if return_lse else result[0]


class BatchDecodeWithPagedKVCacheWrapper(Wrapper):
    def __init__(
        self, float_workspace_buffer: Tensor, kv_layout: str = "NHD", use_cuda_graph: bool = False,
        use_tensor_cores: bool = False, paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None, backend: str = "auto",
        jit_args: object = None, jit_kwargs: object = None, *, batch_invariant: bool = False,
    ) -> None:
        refuse_unless_none(type(self).__name__, jit_args=jit_args, jit_kwargs=jit_kwargs)
        super().__init__(
            float_workspace_buffer, kv_layout, use_cuda_graph, None, None, backend, batch_invariant,
            kv_indptr=paged_kv_indptr_buffer, page_table=paged_kv_indices_buffer,
            last_page_len=paged_kv_last_page_len_buffer,
        )
        self.use_tensor_cores = use_tensor_cores

    def plan(
        self, indptr: Tensor, indices: Tensor, last_page_len: Tensor, num_qo_heads: int,
        num_kv_heads: int, head_dim: int, page_size: int, pos_encoding_mode: str = "NONE",
        window_left: int = -1, logits_soft_cap: float | None = None,
        q_data_type: DataType = None, kv_data_type: DataType = None, o_data_type: DataType = None,
        data_type: DataType = None, sm_scale: float | None = None, rope_scale: float | None = None,
        rope_theta: float | None = None, non_blocking: bool = True,
        block_tables: Tensor | None = None, seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None, disable_split_kv: bool = False, q_len_per_req: int = 1,
        *, window_right: int = 0, is_causal: bool | None = None, use_token_head_sf: bool = False,
        v_sf_swizzled: bool = False, has_sinks: bool | None = None,
    ) -> None:
        op = f"{self._name}.plan"
        refuse_unless_none(
            op, window_right=window_right or None, v_sf_swizzled=v_sf_swizzled or None
        )
        if q_len_per_req < 1:
            raise ValueError(f"{op}: q_len_per_req must be at least 1, got {q_len_per_req}")
        if q_data_type is None:  # an fp8 `data_type` is the cache's alone
            q_data_type = "bfloat16" if as_dtype(data_type) == torch.bfloat16 else "float16"
        batch = len(last_page_len)
        self._plan(
            paged_indices(
                op, even_indptr(batch, q_len_per_req, indptr.device), indptr, indices,
                last_page_len, page_size, seq_lens, block_tables,
            ),
            batch * q_len_per_req,
            Shape(num_qo_heads, num_kv_heads, head_dim, head_dim, page_size),
            Scoring(
                is_causal is not False, pos_encoding_mode, window_left, logits_soft_cap, sm_scale,
                rope_scale, rope_theta,
            ),
            (q_data_type, kv_data_type or data_type, o_data_type),
            non_blocking, forbids_splits(fixed_split_size, disable_split_kv),
            use_token_head_sf=use_token_head_sf,
        )
        self._q_len: int = q_len_per_req

    def run(
        self, q: Tensor, paged_kv_cache: PagedCache, *, q_scale: Scale = None,
        k_scale: Scale = None, v_scale: Scale = None, out: Tensor | None = None,
        lse: Tensor | None = None, return_lse: bool = False, enable_pdl: bool | None = None,
        window_left: int | None = None, sinks: Tensor | None = None,
        q_len_per_req: int | None = None, skip_softmax_threshold_scale_factor: object = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Any:
        op = f"{self._name}.run"
        refuse_unless_none(
            op, skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor
        )
        if self._planned and q_len_per_req not in (None, self._q_len):
            raise ValueError(f"{op}: the plan has q_len_per_req={self._q_len}, got {q_len_per_req}")
        return self._run_paged(
            q, paged_kv_cache, window_left=window_left, sinks=sinks, q_scale=q_scale,
            k_scale=k_scale, v_scale=v_scale, out=out, lse=lse, return_lse=return_lse,
            kv_cache_sf=kv_cache_sf,
        )

    def forward(
        self, q: Tensor, paged_kv_cache: PagedCache, pos_encoding_mode: str = "NONE",
        q_scale: Scale = None, k_scale: Scale = None, v_scale: Scale = None, window_left: int = -1,
        logits_soft_cap: float | None = None, sm_scale: float | None = None,
        rope_scale: float | None = None, rope_theta: float | None = None, *,
        return_lse: bool = False,
    ) -> Any:
        self._scoring = Scoring(
            not self._planned or self._scoring.causal, pos_encoding_mode, window_left,
            logits_soft_cap, sm_scale, rope_scale, rope_theta,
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


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper, indptr: Tensor, indices: Tensor,
    last_page_len: Tensor, num_qo_heads: int, num_kv_heads: int, head_dim: int, page_size: int,
    pos_encoding_mode: str = "NONE", window_left: int = -1, logits_soft_cap: float | None = None,
    q_data_type: DataType = None, kv_data_type: DataType = None, data_type: DataType = None,
    sm_scale: float | None = None, rope_scale: float | None = None, rope_theta: float | None = None,
    non_blocking: bool = True, fixed_split_size: int | None = None, disable_split_kv: bool = False,
    q_len_per_req: int = 1, global_override_indptr_cpu: Tensor | None = None,
) -> None:
    """The class's `plan`, and not the instance's, in whose place engines put this.
    An earlier plan's `o_data_type`, `is_causal` and `use_token_head_sf` stand."""
    earlier = self._planned
    has_own_dtype = earlier and self._out_dtype != earlier["q_data_type"]
    BatchDecodeWithPagedKVCacheWrapper.plan(
        self, indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size,
        pos_encoding_mode, window_left, logits_soft_cap, q_data_type, kv_data_type,
        self._out_dtype if has_own_dtype else None, data_type, sm_scale, rope_scale, rope_theta,
        non_blocking, fixed_split_size=fixed_split_size, disable_split_kv=disable_split_kv,
        q_len_per_req=q_len_per_req, is_causal=self._scoring.causal if earlier else None,
        use_token_head_sf=bool(earlier and self._needs_scales),
    )
# fmt: on
