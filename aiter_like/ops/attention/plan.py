"""Attention schedules. docs/kernels/attention-core.md explains them."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from aiter_like.jit.decorator import compile_ops
from aiter_like.ops.attention.variants import DEFINES, checked_variant
from aiter_like.ops.checks import checked_shape

# These bound what csrc/include/host/schedule.h carves up, and it checks that they do.
_SIMULATED_COMPUTE_UNITS = 8
_BYTES_PER_WORK_TILE, _BLOCKS_PER_COMPUTE_UNIT, _FEWEST_TILE_ROWS = 64, 4, 16

# What a plan must share with a call. MLA's are those that it names to `mla_plan`.
_SETTINGS = (
    "head_dim", "batch", "num_tokens", "num_heads", "batch_invariant", "causal", "dtype",
    "num_kv_heads", "window_left", "window_right", "value_dim", "chunk_size",
    "bidirectional_ranges", "max_query_len",
)  # fmt: skip
_GIVEN = "<a tensor>"


@dataclass(frozen=True)
class AttentionPlan:
    """The result of `plan_attention`. Its contents are private."""

    _schedule: Tensor
    _settings: tuple[Any, ...]


def _count_compute_units(gpu: int) -> int:
    return int(torch.cuda.get_device_properties(gpu).multi_processor_count)


_counted_compute_units = cache(_count_compute_units)  # which a trace would warn about


def _compute_units(like: Tensor) -> int:
    if not like.is_cuda:
        return _SIMULATED_COMPUTE_UNITS
    return (_count_compute_units if is_compiling() else _counted_compute_units)(like.get_device())


def _new_schedule(like: Tensor, work_tiles: int, per_compute_unit: int) -> Tensor:
    work_tiles += per_compute_unit * _compute_units(like) + 8
    return like.new_empty(work_tiles * _BYTES_PER_WORK_TILE, dtype=torch.uint8)


def planned_query_len(op: str, plan: AttentionPlan, has_indptr: bool) -> int | None:
    """The plan's `max_query_len`, which lays it out otherwise than a call without `qo_indptr`."""
    length: int | None = plan._settings[-1]
    if length and not has_indptr:
        raise ValueError(f"{op}: qo_indptr must be given, as it was for plan")
    return length


def range_settings(causal: bool | Tensor, ranges: Tensor | None) -> tuple[bool | str, str | None]:
    """What a plan notes of `causal` and `bidirectional_ranges`. A kernel checks their values."""
    return _GIVEN if isinstance(causal, Tensor) else causal, None if ranges is None else _GIVEN


def schedule_of(op: str, plan: AttentionPlan, *settings: object, name: str = "plan") -> Tensor:
    """The plan's schedule, if it was made with these, the first of `_SETTINGS`."""
    if not isinstance(plan, AttentionPlan):
        raise TypeError(f"{op}: {name} must come from plan_attention, got {type(plan).__name__}")
    if plan._settings[: len(settings)] != settings:
        for setting, wanted, planned in zip(_SETTINGS, settings, plan._settings, strict=False):
            if planned != wanted:
                raise ValueError(f"{op}: {name} must have {setting}={wanted}, got {planned}")
    return plan._schedule


def mla_plan(
    op: str, plan: AttentionPlan, has_indptr: bool, **settings: object
) -> tuple[Tensor, int | None]:
    """The same for MLA, which only some settings concern, and the plan's `max_query_len`."""
    own: dict[str, Any] = dict(zip(_SETTINGS, getattr(plan, "_settings", ()), strict=False))
    schedule = schedule_of(op, plan, *(own | settings | {"head_dim": None}).values())
    return schedule, planned_query_len(op, plan, has_indptr)


@compile_ops("mla", mutates=("schedule",))
def _plan_attention(
    kv_lens: Tensor,
    qo_indptr: Tensor | None,
    num_tokens: int,
    num_heads: int,
    causal: bool,
    window_left: int,
    window_right: int,
    max_query_len: int,
    batch_invariant: bool,
    schedule: Tensor,
) -> None: ...


def _plan_gqa_attention(
    kv_lens: Tensor, qo_indptr: Tensor | None, num_tokens: int, num_heads: int, num_kv_heads: int,
    is_causal: bool, causal: Tensor | None, window_left: int, window_right: int, chunk_size: int,
    bidirectional_ranges: Tensor | None, max_query_len: int, batch_invariant: bool,
    schedule: Tensor,
) -> None: ...  # fmt: skip


_PLAN_GQA = {
    variant: compile_ops("attention", mutates=("schedule",), defines=defines)(_plan_gqa_attention)
    for variant, defines in DEFINES.items()
}


def plan_attention(
    kv_lens: Tensor,
    *,
    num_tokens: int,
    num_heads: int,
    num_kv_heads: int = 1,
    head_dim: int | None = None,
    value_dim: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    qo_indptr: Tensor | None = None,
    causal: bool | Tensor = True,
    window_left: int = -1,
    window_right: int = -1,
    chunk_size: int = 0,
    bidirectional_ranges: Tensor | None = None,
    max_query_len: int | None = None,
    batch_invariant: bool = False,
    out: AttentionPlan | None = None,
) -> AttentionPlan:
    """Schedules a step's attention once, for all of its layers to take as `plan=`.

    Attention schedules itself when it has no plan; a plan only saves that small kernel in each
    layer. Planning runs on the device, never synchronises, and can be captured in a graph. The plan
    holds the lengths as they are when it runs: using it after they change is a fault.

    kv_lens, qo_indptr, causal, window_left, window_right, chunk_size, bidirectional_ranges,
        batch_invariant: as the attention call will have them. For a call with a `mask`, `causal`
        is False unless the call sets it.
    max_query_len: as in `paged_attention`, where it takes the place of the call's.
    num_tokens, num_heads: the first two axes of its queries.
    head_dim, dtype: the width and dtype of the queries of `paged_attention` or `ragged_attention`.
        Without `head_dim` the plan is for `mla_attention`, in either dtype.
    value_dim: by default `head_dim`, but 128 with a `head_dim` of 192.
    out: an earlier plan with the same settings and batch size. It is rewritten, so that a graph
        which captured calls with it follows.
    """
    (batch,) = checked_shape("plan_attention", "kv_lens", kv_lens, 1)
    window = window_left, window_right
    if head_dim is None and num_kv_heads != 1:
        raise ValueError(
            "plan_attention: without head_dim the plan is for MLA, so num_kv_heads must be 1, "
            f"got {num_kv_heads}"
        )
    if num_tokens < 0 or num_heads < 1:
        raise ValueError(
            "plan_attention: num_tokens must be at least 0 and num_heads at least 1, "
            f"got {num_tokens} and {num_heads}"
        )
    if num_kv_heads < 1 or num_heads % num_kv_heads:
        raise ValueError(
            f"plan_attention: num_kv_heads must divide num_heads={num_heads}, got {num_kv_heads}"
        )
    if head_dim is not None and value_dim is None:
        value_dim = 128 if head_dim == 192 else head_dim
    max_query_len = None if qo_indptr is None else max_query_len
    is_causal, has_ranges = range_settings(causal, bidirectional_ranges)
    settings = (
        head_dim, batch, num_tokens, num_heads, batch_invariant, is_causal, dtype, num_kv_heads,
        *window, value_dim, chunk_size, has_ranges, max_query_len,
    )  # fmt: skip
    schedule = None if out is None else schedule_of("plan_attention", out, *settings, name="out")
    queries = qo_indptr, num_tokens, num_heads
    if head_dim is None or value_dim is None:
        if isinstance(causal, Tensor) or chunk_size or has_ranges:
            raise ValueError(
                "plan_attention: without head_dim the plan is for MLA, which takes no tensor as "
                "causal, no chunk_size and no bidirectional_ranges"
            )
        work_tiles = 2 * batch + num_tokens * num_heads // _FEWEST_TILE_ROWS
        if schedule is None:
            schedule = _new_schedule(kv_lens, work_tiles, 2 * _BLOCKS_PER_COMPUTE_UNIT)
        _plan_attention(
            kv_lens, *queries, causal, *window, max_query_len or 0, batch_invariant, schedule
        )
    else:
        native = _PLAN_GQA[checked_variant("plan_attention", dtype, head_dim, value_dim)]
        # A prefill tile has 64 rows or more; decode tiles add at most one for each request.
        work_tiles = 2 * num_kv_heads * (batch + 2) + num_tokens * num_heads // 64
        if schedule is None:
            schedule = _new_schedule(kv_lens, work_tiles, 3 * _BLOCKS_PER_COMPUTE_UNIT)
        all_causal, flags = (False, causal) if isinstance(causal, Tensor) else (causal, None)
        native(
            kv_lens, *queries, num_kv_heads, all_causal, flags, *window, chunk_size,
            bidirectional_ranges, max_query_len or 0, batch_invariant, schedule,
        )  # fmt: skip
    return out or AttentionPlan(schedule, settings)
