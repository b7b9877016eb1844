"""Importing this registers `attn_implementation="aiter_like"` with transformers, for inference.

It takes the masks that transformers makes for torch's SDPA, so padding, sliding windows, packed
sequences and static caches all work. Each request's keys are read in place, as one page. A model
that would read those masks otherwise is refused when it is built.
"""

import re
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

import aiter_like
from aiter_like.compat._unsupported import refuse_unless_default, refuse_unless_none

_NAME = "aiter_like"
_OP = f'attn_implementation="{_NAME}"'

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


def _flat_mask(op: str, mask: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    shapes = [(b, 1, q, keys) for b in (batch, 1) for q in (queries, 1)]
    if mask.dtype != torch.bool or tuple(mask.shape) not in shapes:
        raise ValueError(
            f"{op}: attention_mask must be bool [{batch=}, 1, {queries=}, {keys=}], "
            f"got {mask.dtype} {list(mask.shape)}"
        )
    return mask.expand(batch, 1, queries, keys).flatten().contiguous()


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    output_attentions: bool | None = None,
    cu_seq_lens_q: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Inputs are [batch, heads, length, d]; the output is [batch, length, heads, d]."""
    op = f"{_OP} in {type(module).__name__}"
    refuse_unless_default(
        op, dropout=(dropout, 0.0), output_attentions=(bool(output_attentions), False)
    )
    refuse_unless_none(op, **{name: x for name, x in kwargs.items() if name not in _HARMLESS})
    batch, queries, keys = max(len(query), len(key)), query.shape[2], key.shape[2]
    if len(query) != len(key):  # such as learned queries, which serve the whole batch
        query, key, value = (x.expand(batch, -1, -1, -1) for x in (query, key, value))
    causal, mask = False, None
    if attention_mask is not None:
        mask = _flat_mask(op, attention_mask, batch, queries, keys)
    elif cu_seq_lens_q is not None and len(cu_seq_lens_q) > batch + 1:
        raise NotImplementedError(
            f"{op}: cu_seq_lens_q is not supported; mark packed sequences by position_ids, with "
            "use_cache=False and no attention_mask"
        )
    elif queries > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        causal, keys = True, queries  # any further keys are a static cache's free rows
    requests = torch.arange(batch + 1, dtype=torch.int32, device=query.device)
    out = aiter_like.paged_attention(
        query.transpose(1, 2).flatten(0, 1),
        key.transpose(1, 2),
        value.transpose(1, 2),
        requests[:-1, None],
        requests.new_full((batch,), keys),
        qo_indptr=requests * queries if queries > 1 else None,
        sm_scale=scaling,
        causal=causal,
        mask=mask,
        logits_soft_cap=softcap,
        sinks=None if s_aux is None else s_aux.float(),
    )
    return out.unflatten(0, (batch, queries)), None


def _mask(*, allow_is_causal_skip: bool = True, **arguments: Any) -> Any:
    """Where a causal mask is left out, each layer's `is_causal` stands for it. Only plain decoders
    can be trusted to set that: AIMv2's text encoder and PaliGemma do not."""
    config = arguments.get("config")
    if objection := _objection_to_config(type(config)):
        raise NotImplementedError(f'{_OP}: {objection}; give it "eager"')
    is_two_way = getattr(config, "use_bidirectional_attention", None) is True
    is_decoder = hasattr(config, "use_cache") and not is_two_way
    return sdpa_mask(allow_is_causal_skip=allow_is_causal_skip and is_decoder, **arguments)


def _objection(model: type[PreTrainedModel]) -> str | None:
    """Judges a model by what it declares, and by the names in the files that define it."""
    files = {c.__module__ for c in model.__mro__[: model.__mro__.index(PreTrainedModel)]}
    names = {name: x for file in files for name, x in vars(sys.modules[file]).items()}
    layers = [
        name
        for name, x in names.items()
        if isinstance(x, type) and issubclass(x, torch.nn.Module) and x.__module__ in files
    ]
    calls_us = "ALL_ATTENTION_FUNCTIONS" in names
    has_own_table = any(name.endswith("ATTENTION_CLASSES") for name in names)
    if has_own_table or (not calls_us and any("Attention" in name for name in layers)):
        return "computes attention itself"
    takes_masks = calls_us or any(re.fullmatch(r"create_\w+_mask", name) for name in names)
    # SDPA has no sinks, so a model with them can only declare that it takes other back ends.
    takes_others = model._supports_attention_backend and model._supports_flash_attn
    if takes_masks and not (model._supports_sdpa or takes_others):
        return "does not take SDPA's masks"
    return None


def _descendants(model: type[PreTrainedModel]) -> list[type[PreTrainedModel]]:
    return [each for child in model.__subclasses__() for each in (child, *_descendants(child))]


@cache
def _shared_objection(config: type) -> str | None:
    models = [model for model in _descendants(PreTrainedModel) if model.config_class is config]
    objections = [_objection(model) for model in models]
    return f"{config.__name__}'s model {objections[0]}" if models and all(objections) else None


@torch.compiler.assume_constant_result
def _objection_to_config(config: type) -> str | None:
    """A config may get our name after its model was built, as when two models share it."""
    return _shared_objection(config)


# transformers checks a model against its own back ends here, and has no hook for others.
_transformers_check = PreTrainedModel.get_correct_attn_implementation


def _check(
    self: PreTrainedModel, requested_attention: str | None, *args: Any, **kwargs: Any
) -> Any:
    if requested_attention == _NAME and (objection := _objection(type(self))):
        raise NotImplementedError(
            f'{_OP}: {type(self).__name__} {objection}; give it "eager". For a model with several '
            'parts, name each one\'s, as in {"text_config": "aiter_like"}'
        )
    return _transformers_check(self, requested_attention, *args, **kwargs)


PreTrainedModel.get_correct_attn_implementation = _check
AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
