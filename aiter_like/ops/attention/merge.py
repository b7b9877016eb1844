"""Merging attention results that each cover a part of the keys."""

import torch
import torch.distributed as dist
from torch import Tensor

from aiter_like.jit.decorator import compile_ops
from aiter_like.jit.gradients import trace_writes


@compile_ops("merge", mutates=("out", "lse"), in_place=[("out", "out_a"), ("out", "out_b")])
def _merge_attention(
    out_a: Tensor,
    lse_a: Tensor,
    out_b: Tensor,
    lse_b: Tensor,
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor,
    is_stack: bool,
) -> None: ...


def merge_attention(
    out_a: Tensor,
    lse_a: Tensor,
    out_b: Tensor,
    lse_b: Tensor,
    *,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The attention output and lse over two disjoint sets of keys, from those over each.

    out_a, out_b, out: [tokens, heads, d] in bf16, fp16 or fp32; d is a multiple of 8. `out` may be
        either input.
    lse_a, lse_b, lse: fp32 [tokens, heads], natural log. Where an input's is -inf, its output is
        not used.
    sinks: [heads], fp32 or 16-bit. They scale the output and stay out of lse, so give them to the
        last merge only, and not to the attention calls before it.
    """
    out = out_a.new_empty(out_a.shape) if out is None else out
    lse = out_a.new_empty(out_a.shape[:2], dtype=torch.float32) if lse is None else lse
    _merge_attention(out_a, lse_a, out_b, lse_b, sinks, out, lse, False)
    return out, lse


def merge_many(outs: Tensor, lses: Tensor, *, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The same for one or more results, stacked along a first axis."""
    out, lse = outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])
    _merge_attention(outs[0], lses[0], outs[1:], lses[1:], sinks, out, lse, True)
    return out, lse


@compile_ops("merge", mutates=(), function="check_result")
def _merge_attention_across_ranks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> None:
    """Only checks, so that a refused call has sent nothing."""


def merge_attention_across_ranks(
    out: Tensor,
    lse: Tensor,
    group: "dist.ProcessGroup | None" = None,
    *,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The attention output and lse over all keys, from each rank's over its own share of them.

    It is collective: one all-gather over `group` (by default all ranks), then `merge_attention`'s
    kernel. Every rank passes results for the same queries, and gets the same bits.

    out: [tokens, heads, d] in bf16, fp16 or fp32; d is a multiple of 8.
    lse: fp32 [tokens, heads], natural log; -inf where this rank has no keys.
    sinks: fp32 [heads]. Give them here, and not to the attention call.
    """
    _merge_attention_across_ranks(out, lse, sinks)
    ranks = dist.get_world_size(group)
    if ranks < 1:
        raise ValueError("merge_attention_across_ranks: group must hold this rank")
    # Each row travels with its lse, repeated to 16 bytes so that the next row stays aligned.
    words = out.view(torch.int32), lse.view(torch.int32)[..., None].expand(-1, -1, 4)
    message = torch.cat(words, -1).contiguous()
    gathered = message.new_empty((ranks, *message.shape))
    dist.all_gather_into_tensor(gathered.flatten(), message.flatten(), group)
    outs, lses = gathered[..., :-4].view(out.dtype), gathered[..., -4].view(torch.float32)
    merged = merge_many(outs, lses, sinks=sinks)
    trace_writes("merge_attention_across_ranks", merged, [out, lse])  # autograd lost them as words
    return merged
