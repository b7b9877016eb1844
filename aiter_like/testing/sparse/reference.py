"""The reference for sparse MLA, in float64."""

import torch
from torch import Tensor

from aiter_like.ops.attention.sparse import ExtraKeys
from aiter_like.testing.mla.reference import Scale, attend, capped, value_dim, whole_rows


def _listed(keys: ExtraKeys, token: int) -> Tensor:
    slots = keys.slots[token, : None if keys.slot_lens is None else int(keys.slot_lens[token])]
    slots, page_size = slots[slots >= 0].long(), keys.ckv_cache.shape[1]
    where = (slots // page_size, slots % page_size)
    return whole_rows(keys.ckv_cache, keys.kpe_cache, keys.ckv_scale, keys.kpe_scale, where)


def sparse_mla_attention(
    q_nope: Tensor,
    q_pe: Tensor | None,
    ckv_cache: Tensor,
    kpe_cache: Tensor | None,
    slots: Tensor,
    *,
    sm_scale: float,
    slot_lens: Tensor | None = None,
    extra: ExtraKeys | None = None,
    logits_soft_cap: float | None = None,
    q_scale: Scale = None,
    ckv_scale: Scale = None,
    kpe_scale: Scale = None,
    value_includes_pe: bool = False,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, lse and largest logits."""
    q = whole_rows(q_nope, q_pe, q_scale, q_scale, (slice(None),))
    width = value_dim(q, q_pe, value_includes_pe)
    out, lse = q.new_zeros(*q.shape[:2], width), q.new_full(q.shape[:2], -torch.inf)
    top = lse.clone()
    lists = ExtraKeys(ckv_cache, kpe_cache, slots, slot_lens, ckv_scale, kpe_scale), extra
    for token in range(len(q)):
        keys = torch.cat([_listed(each, token) for each in lists if each is not None])
        if len(keys):
            mine = slice(token, token + 1)
            scores = capped(sm_scale * q[mine] @ keys.T, logits_soft_cap)
            visible = keys.new_ones(1, len(keys), dtype=torch.bool)
            out[mine], lse[mine] = attend(scores, keys[:, :width], visible, sinks)
            top[mine] = scores.amax(-1)
    return out, lse, top
