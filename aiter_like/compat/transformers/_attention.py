"""The attention function. Each request's keys are read in place, as one page."""

from typing import Any

import torch
from torch import Tensor

import aiter_like
from aiter_like.compat._unsupported import refuse_unless_default, refuse_unless_none
from aiter_like.compat.transformers._masks import Pattern, pattern_of, pattern_of_counts

NAME = "aiter_like"
OP = f'attn_implementation="{NAME}"'

# Models hand attention many keywords that are meant for others, or that the mask already expresses.
# Any further one may change the result, and is refused.
_HARMLESS = frozenset({
    "cache_position", "cu_seq_lens_k", "deterministic", "encoder_attention_mask",
    "encoder_hidden_states", "grid_thw", "image_sizes", "input_ids", "interpolate_pos_encoding",
    "labels", "logits_to_keep", "max_length_k", "max_length_q", "mm_token_type_ids",
    "num_items_in_batch", "output_hidden_states", "output_router_logits", "past_key_values",
    "position_embeddings", "position_ids", "return_dict", "seq_idx", "shift_labels",
    "sliding_window", "token_type_ids", "use_cache",
})  # fmt: skip


def _require_shape(op: str, name: str, x: Tensor, **sizes: int) -> None:
    *leading, keys = sizes.values()
    fits = all(size in (1, wanted) for size, wanted in zip(x.shape, leading, strict=False))
    if x.dim() != 4 or not fits or x.shape[-1] != keys:
        axes = ", ".join(f"{axis}={size}" for axis, size in sizes.items())
        raise ValueError(
            f"{op}: {name} must have shape [{axes}], or 1 on any of the first three axes, "
            f"got {list(x.shape)}"
        )


def _dense_rows(x: Tensor | None) -> Tensor | None:
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


def _bias(terms: list[Tensor], dtype: torch.dtype) -> Tensor | None:
    if not terms:
        return None
    bias = terms[0] if len(terms) == 1 else sum(terms[1:], terms[0].float())
    return _dense_rows(bias if bias.dtype == dtype else bias.float())


def _lists(lists: Tensor, heads: int, kv_heads: int) -> Tensor:
    """From [batch, (heads of the indexer,) queries, n] to a list for each token."""
    lists = (lists[:, :, None] if lists.dim() == 3 else lists.transpose(1, 2)).flatten(0, 1)
    if lists.shape[1] not in (1, kv_heads, heads):
        lists = lists.repeat_interleave(heads // lists.shape[1], 1)
    return lists.contiguous()


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    layer_mask: tuple[Tensor | None] | None = None,
    output_attentions: bool | None = None,
    cu_seq_lens_q: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Inputs are [batch, heads, length, d]; the output is [batch, length, heads, d].

    layer_mask: holds the mask that a layer with `block_indices` was given, and may not pass on.
    """
    op = f"{OP} in {type(module).__name__}"
    refuse_unless_default(
        op, dropout=(dropout, 0.0), output_attentions=(bool(output_attentions), False)
    )
    refuse_unless_none(op, **{name: x for name, x in kwargs.items() if name not in _HARMLESS})
    if layer_mask is None or indices is not None:
        refuse_unless_none(op, block_indices=block_indices)
    batch, heads, queries, keys = max(len(query), len(key)), *query.shape[1:3], key.shape[2]
    if len(query) != len(key):  # such as learned queries, which serve the whole batch
        query, key, value = (x.expand(batch, -1, -1, -1) for x in (query, key, value))
    terms = []
    for name, x in (("attention_mask", attention_mask), ("position_bias", position_bias)):
        if x is not None:
            _require_shape(op, name, x, batch=batch, heads=heads, queries=queries, keys=keys)
            if x.is_floating_point():
                terms.append(x)
            elif x.dtype != torch.bool or x is position_bias:
                raise TypeError(f"{op}: {name} must be additive or a bool mask, got {x.dtype}")
    counts = layer_mask[0] if layer_mask and block_indices is not None else None
    if attention_mask is not None:
        pattern = pattern_of(attention_mask) if attention_mask.itemsize == 1 else Pattern(keys)
    elif cu_seq_lens_q is not None and len(cu_seq_lens_q) > batch + 1:
        raise NotImplementedError(
            f"{op}: cu_seq_lens_q is not supported; mark packed sequences by position_ids, with "
            "use_cache=False and no attention_mask"
        )
    elif counts is not None:
        pattern = pattern_of_counts(counts, keys)
    elif queries > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        pattern = Pattern(queries, True)  # any further keys are a static cache's free rows
    else:
        pattern = Pattern(keys)
    lens, mask = pattern.keys, _dense_rows(pattern.mask)
    options: dict[str, Any] = {}
    if (lists := indices if block_indices is None else block_indices) is not None:
        size = 1 if block_indices is None else module.indexer.block_size
        options = {"block_indices": _lists(lists, heads, key.shape[1]), "block_size": size}
        if mask is not None:  # which cannot go with the lists
            terms.append(torch.where(mask, query.new_zeros(()), -torch.inf))
            mask = None
    requests = torch.arange(batch + 1, dtype=torch.int32, device=query.device)
    out = aiter_like.paged_attention(
        query.transpose(1, 2).flatten(0, 1),
        key.transpose(1, 2),
        value.transpose(1, 2),
        requests[:-1, None],
        lens if isinstance(lens, Tensor) else requests.new_full((batch,), lens),
        qo_indptr=requests * queries if queries > 1 else None,
        sm_scale=scaling,
        causal=pattern.causal,
        window_left=pattern.window_left,
        window_right=pattern.window_right,
        mask=mask,
        bias=_bias(terms, query.dtype),
        logits_soft_cap=softcap,
        sinks=None if s_aux is None else s_aux.float(),
        **options,
    )
    return out.unflatten(0, (batch, queries)), None
