"""Attention on [batch, length, heads, d] and RoPE in float64, as the peers describe them."""

import torch

from aiter_like.testing.mla.cases import assert_attention_matches


def attention(q, k, v, left=-1, right=-1, *, cap=0, slopes=None, bias=0, first=0, scale=None):
    """The output, and lse [batch, heads, queries]. Keys before `first` are hidden."""
    group = q.shape[2] // k.shape[2]
    k, v = (x.double().repeat_interleave(group, 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k) * (scale or q.shape[-1] ** -0.5)
    scores = (cap * (scores / cap).tanh() if cap else scores) + bias
    key = torch.arange(k.shape[1], device=q.device)
    ahead = key - torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=q.device)[:, None]
    if slopes is not None:
        scores -= slopes[..., None, None] * ahead.abs()
    hidden = (key < first) | ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    scores = scores.masked_fill(hidden, -torch.inf)
    out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).nan_to_num(), v)
    return out, scores.logsumexp(-1)


def ragged(q, k, v, q_lens, kv_lens, *window, **options):
    """The output [tokens, heads, d], and lse [heads, tokens]."""
    requests = zip(q.split(q_lens), k.split(kv_lens), v.split(kv_lens), strict=True)
    results = [attention(*(x[None] for x in each), *window, **options) for each in requests]
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs, 1)[0], torch.cat(lses, 2)[0]


def assert_output_matches(out, expected):
    assert_attention_matches((out, expected[1]), expected)


def rotated(x, cos, sin, is_neox, is_last=False):
    """`cos` and `sin` have an entry for each channel that turns, and broadcast against `x`."""
    out, width = x.double(), cos.shape[-1]
    part = out[..., -width:] if is_last else out[..., :width]
    a, b = part.chunk(2, -1) if is_neox else (part[..., ::2], part[..., 1::2])
    turned = torch.cat([-b, a], -1) if is_neox else torch.stack([-b, a], -1).flatten(-2)
    part.copy_(part * cos + turned * sin)
    return out


def for_each_channel(table, is_neox):
    return torch.cat([table, table], -1) if is_neox else table.repeat_interleave(2, -1)


def assert_rounded(actual, exact):
    torch.testing.assert_close(actual.double(), exact, rtol=2**-8, atol=1e-5)
