"""`flashinfer.cascade`: merges, and shared prefixes. Each `s` is an lse in base 2."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from aiter_like.compat._requests import even_indptr
from aiter_like.compat._unsupported import refuse_unless_default
from aiter_like.compat.flashinfer._attention import (
    DataType,
    PagedCache,
    Scoring,
    split_cache,
    token_major,
)
from aiter_like.compat.flashinfer._masks import as_bool
from aiter_like.compat.flashinfer.decode import BatchDecodeWithPagedKVCacheWrapper
from aiter_like.compat.flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper
from aiter_like.ops.attention.merge import merge_attention, merge_many
from aiter_like.ops.attention.shared_prefix import SharedPrefixes, shared_prefix_attention
from aiter_like.ops.checks import require_tensors

__all__ = [
    "BatchDecodeWithSharedPrefixPagedKVCacheWrapper",
    "BatchPrefillWithSharedPrefixPagedKVCacheWrapper",
    "MultiLevelCascadeAttentionWrapper",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
]

_LN2 = math.log(2)
_LEVEL = SharedPrefixes._fields[:5]  # which a wrapper's plan has, under the same names


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    v, lse = merge_attention(v_a, s_a.float() * _LN2, v_b, s_b.float() * _LN2)
    return v, lse.div_(_LN2)


def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None
) -> None:
    """Rows where `mask` is False stay as they are."""
    if mask is not None:
        if mask.shape != v.shape[:1]:
            raise ValueError(
                f"merge_state_in_place: mask must have shape [{len(v)}], got {list(mask.shape)}"
            )
        mask, old_v, old_s = as_bool("merge_state_in_place", "mask", mask), v.clone(), s.clone()
    merge_attention(v, s * _LN2, v_other, s_other * _LN2, out=v, lse=s)
    s.div_(_LN2)
    if mask is not None:
        v.copy_(v.where(mask[:, None, None], old_v))
        s.copy_(s.where(mask[:, None], old_s))


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """v: [tokens, states, heads, d]. s: [tokens, states, heads]."""
    require_tensors("merge_states", v=(v, 4), s=(s, 3))
    if v.shape[1] == 0:
        return v.sum(1), s.float().logsumexp(1)
    merged, lse = merge_many(v.transpose(0, 1), s.float().transpose(0, 1) * _LN2)
    return merged, lse.div_(_LN2)


class _Cascade:
    """Each level's plan is kept by a wrapper of its own. The last has the requests' own keys."""

    _levels: list[Any]

    def end_forward(self) -> None:
        """Does nothing, as in FlashInfer."""

    def prewarm_paged_kv_stride_variant(self, variant: str = "independent") -> None:
        """Does nothing: our kernels take any strides."""

    def _run(self, q: Tensor, cache: PagedCache, shared: Sequence[Tensor] = ()) -> Any:
        """`shared` are keys and values that lie outside the cache, and that every query sees."""
        op, layout = f"{type(self).__name__}.run", self._levels[-1]._kv_layout
        k, v = token_major(op, layout, *split_cache(op, "paged_kv_cache", layout, cache))
        *outer, own = (level._planned_arguments(q, k, v) for level in self._levels)
        prefixes = [SharedPrefixes(*(level[name] for name in _LEVEL)) for level in outer]
        if shared and shared[0].numel():
            keys, values = token_major(op, layout, *shared)
            page, length = even_indptr(1, len(keys), q.device)[:, None]
            everyone, caches = even_indptr(1, len(q), q.device), (keys[None], values[None])
            prefixes.append(SharedPrefixes(page[None], length, everyone, caches=caches))
        scoring = self._levels[-1]._scoring
        return shared_prefix_attention(
            q, k, v, prefixes=prefixes, **{name: own[name] for name in _LEVEL},
            causal=scoring.causal, sm_scale=scoring.sm_scale,
            logits_soft_cap=scoring.logits_soft_cap,
        )  # fmt: skip


# fmt: off
class MultiLevelCascadeAttentionWrapper(_Cascade):
    def __init__(
        self, num_levels: int, float_workspace_buffer: Tensor, kv_layout: str = "NHD",
        use_cuda_graph: bool = False, qo_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indices_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_last_page_len_buf_arr: Sequence[Tensor] | None = None,
    ) -> None:
        self.is_cuda_graph_enabled = use_cuda_graph
        lists = (
            qo_indptr_buf_arr, paged_kv_indptr_buf_arr, paged_kv_indices_buf_arr,
            paged_kv_last_page_len_buf_arr,
        )
        missing: list[Any] = [None] * num_levels
        self._levels = [
            BatchPrefillWithPagedKVCacheWrapper(
                float_workspace_buffer, kv_layout, use_cuda_graph, *buffers
            )
            for buffers in self._by_level(num_levels, [each or missing for each in lists])
        ]

    def _by_level(self, count: int, lists: Sequence[Sequence[Tensor]]) -> list[tuple[Any, ...]]:
        if count < 1 or any(len(each) != count for each in lists):
            raise ValueError(
                f"{type(self).__name__}: each list must have a tensor for each of {count} levels, "
                f"which are at least 1, got {[len(each) for each in lists]}"
            )
        return list(zip(*lists, strict=True))

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffers: Sequence[Tensor]
    ) -> None:
        for level in self._levels:
            level.device = float_workspace_buffer.device

    def plan(
        self, qo_indptr_arr: Sequence[Tensor], paged_kv_indptr_arr: Sequence[Tensor],
        paged_kv_indices_arr: Sequence[Tensor], paged_kv_last_page_len: Sequence[Tensor],
        num_qo_heads: int, num_kv_heads: int, head_dim: int, page_size: int, causal: bool = False,
        pos_encoding_mode: str = "NONE", use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None, window_left: int = -1, logits_soft_cap: float | None = None,
        rope_scale: float | None = None, rope_theta: float | None = None,
        q_data_type: DataType = "float16", kv_data_type: DataType = None,
    ) -> None:
        """FlashInfer counts positions within each level, so whatever needs them is refused."""
        refuse_unless_default(
            f"{type(self).__name__}.plan", pos_encoding_mode=(pos_encoding_mode, "NONE"),
            window_left=(window_left, -1),
        )
        lists = qo_indptr_arr, paged_kv_indptr_arr, paged_kv_indices_arr, paged_kv_last_page_len
        by_level = self._by_level(len(self._levels), lists)
        for level, indices in zip(self._levels, by_level, strict=True):
            level.plan(
                *indices, num_qo_heads, num_kv_heads, head_dim, page_size,
                causal=causal and level is self._levels[-1], sm_scale=sm_scale,
                logits_soft_cap=logits_soft_cap, q_data_type=q_data_type, kv_data_type=kv_data_type,
            )

    def run(self, q: Tensor, paged_kv_cache: PagedCache) -> Any:
        return self._run(q, paged_kv_cache)

    begin_forward = plan
    forward = run


class _OnePrefix(_Cascade):
    _wrapper: Any

    def __init__(self, float_workspace_buffer: Tensor, kv_layout: str = "NHD") -> None:
        self._levels = [self._wrapper(float_workspace_buffer, kv_layout)]

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor
    ) -> None:
        self._levels[0].device = float_workspace_buffer.device


class BatchDecodeWithSharedPrefixPagedKVCacheWrapper(_OnePrefix):
    _wrapper = BatchDecodeWithPagedKVCacheWrapper

    def begin_forward(
        self, unique_kv_indptr: Tensor, unique_kv_indices: Tensor, unique_kv_last_page_len: Tensor,
        num_qo_heads: int, num_kv_heads: int, head_dim: int, page_size: int,
        data_type: DataType = "float16",
    ) -> None:
        self._levels[0].plan(
            unique_kv_indptr, unique_kv_indices, unique_kv_last_page_len, num_qo_heads,
            num_kv_heads, head_dim, page_size, data_type=data_type,
        )

    def forward(
        self, q: Tensor, k_shared: Tensor, v_shared: Tensor, unique_kv_cache: PagedCache
    ) -> Any:
        return self._run(q, unique_kv_cache, (k_shared, v_shared))


class BatchPrefillWithSharedPrefixPagedKVCacheWrapper(_OnePrefix):
    """As in FlashInfer, it takes fp16 alone."""

    _wrapper = BatchPrefillWithPagedKVCacheWrapper

    def begin_forward(
        self, qo_indptr: Tensor, paged_kv_indptr: Tensor, paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor, num_qo_heads: int, num_kv_heads: int, head_dim: int,
        page_size: int,
    ) -> None:
        self._levels[0].plan(
            qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, num_qo_heads,
            num_kv_heads, head_dim, page_size,
        )

    def forward(
        self, q: Tensor, k_shared: Tensor, v_shared: Tensor, unique_kv_cache: PagedCache,
        causal: bool = False, use_fp16_qk_reduction: bool = False, sm_scale: float | None = None,
        rope_scale: float | None = None, rope_theta: float | None = None,
    ) -> Any:
        """It applies no RoPE, whatever `rope_scale` and `rope_theta` say, as in FlashInfer."""
        self._levels[0]._scoring = Scoring(causal, "NONE", -1, None, sm_scale, None, None)
        return self._run(q, unique_kv_cache, (k_shared, v_shared))
# fmt: on
