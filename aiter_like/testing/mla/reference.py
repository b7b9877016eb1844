"""References for MLA and for merging, in float64."""

import torch
from torch import Tensor

from aiter_like.testing.formats import dequantize
from aiter_like.testing.reference import raw

Scale = Tensor | float | None


def rows_at(data: Tensor, scale: Scale, where: tuple[Tensor | slice, ...]) -> Tensor:
    """`data[where]`, dequantised if it has a scale."""
    rows = raw(data)[where].view(data.dtype)
    if data.itemsize == 2 or scale is None:
        return rows.double()
    if isinstance(scale, Tensor) and scale.dim() >= 3:
        return dequantize(rows, raw(scale)[where].view(scale.dtype))
    return rows.double() * scale


def whole_rows(
    latent: Tensor,
    rope: Tensor | None,
    latent_scale: Scale,
    rope_scale: Scale,
    where: tuple[Tensor | slice, ...],
) -> Tensor:
    rows = rows_at(latent, latent_scale, where)
    return rows if rope is None else torch.cat([rows, rows_at(rope, rope_scale, where)], -1)


def value_dim(q: Tensor, q_pe: Tensor | None, includes_pe: bool) -> int:
    return q.shape[-1] - (0 if includes_pe or q_pe is None else q_pe.shape[-1])


def capped(scores: Tensor, cap: float | None) -> Tensor:
    return cap * (scores / cap).tanh() if cap else scores


def attend(
    scores: Tensor, values: Tensor, visible: Tensor, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """scores [tokens, heads, keys], values [keys, d], visible [tokens, keys]."""
    scores = scores.masked_fill(~visible[:, None], -torch.inf)
    lse = scores.logsumexp(-1)
    denominator = lse if sinks is None else torch.logaddexp(lse, sinks.double())
    weights = (scores - denominator[..., None]).exp().masked_fill(~visible[:, None], 0)
    return weights @ values, lse


def mla_attention(
    q_nope: Tensor,
    q_pe: Tensor | None,
    ckv_cache: Tensor,
    kpe_cache: Tensor | None,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    sm_scale: float,
    qo_indptr: Tensor | None = None,
    kv_indptr: Tensor | None = None,
    causal: bool = True,
    window_left: int = -1,
    window_right: int = -1,
    logits_soft_cap: float | None = None,
    q_scale: Scale = None,
    ckv_scale: Scale = None,
    kpe_scale: Scale = None,
    value_includes_pe: bool = False,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and lse."""
    device, page_size = q_nope.device, ckv_cache.shape[1]
    q = whole_rows(q_nope, q_pe, q_scale, q_scale, (slice(None),))
    width = value_dim(q, q_pe, value_includes_pe)
    out, lse = q.new_zeros(*q.shape[:2], width), q.new_full(q.shape[:2], -torch.inf)
    starts = range(len(kv_lens) + 1) if qo_indptr is None else qo_indptr.tolist()
    for request, length in enumerate(kv_lens.tolist()):
        listed = page_table[request] if kv_indptr is None else page_table[int(kv_indptr[request]) :]
        position = torch.arange(length, device=device)
        position = position[listed[position // page_size] >= 0]
        where = (listed[position // page_size].long(), position % page_size)
        keys = whole_rows(ckv_cache, kpe_cache, ckv_scale, kpe_scale, where)
        mine = slice(starts[request], starts[request + 1])
        ahead = position - torch.arange(length - len(q[mine]), length, device=device)[:, None]
        visible = (ahead <= 0) if causal else (ahead <= window_right) | (window_right < 0)
        visible &= (ahead >= -window_left) | (window_left < 0)
        scores = capped(sm_scale * q[mine] @ keys.T, logits_soft_cap)
        out[mine], lse[mine] = attend(scores, keys[:, :width], visible, sinks)
    return out, lse


def merge_attention(
    outs: Tensor, lses: Tensor, sinks: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Of results stacked along a first axis."""
    lse = lses.double().logsumexp(0)
    denominator = lse if sinks is None else torch.logaddexp(lse, sinks.double())
    weighted = outs.double() * (lses - denominator).exp()[..., None]
    return weighted.masked_fill((lses == -torch.inf)[..., None], 0).sum(0), lse
