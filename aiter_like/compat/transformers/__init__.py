"""Importing this registers `attn_implementation="aiter_like"` with transformers, for inference.

It takes the masks that transformers makes for torch's SDPA, so padding, sliding windows, packed
sequences and static caches all work. A model that would read those masks otherwise is refused when
it is built.
"""

import re
import sys
from functools import cache
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from aiter_like.compat.transformers._attention import NAME, OP, attention
from aiter_like.compat.transformers._masks import sdpa_mask_with_pattern


def _mask(*, allow_is_causal_skip: bool = True, **arguments: Any) -> Any:
    """Where a causal mask is left out, each layer's `is_causal` stands for it. Only plain decoders
    can be trusted to set that: AIMv2's text encoder and PaliGemma do not. In transformers 5.17, nor
    does UMT5, and Doge passes a mask of its own that is then not causal."""
    config = arguments.get("config")
    if objection := _objection_to_config(type(config)):
        raise NotImplementedError(f'{OP}: {objection}; give it "eager"')
    is_two_way = getattr(config, "use_bidirectional_attention", None) is True
    is_plain = getattr(config, "model_type", None) not in ("doge", "umt5")
    is_decoder = hasattr(config, "use_cache") and is_plain and not is_two_way
    may_skip = allow_is_causal_skip and is_decoder
    return sdpa_mask_with_pattern(allow_is_causal_skip=may_skip, **arguments)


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


def _pass_on_mask(layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """MiniMax-M3's sparse layers would hand us their blocks of keys, but not their padding."""
    if layer.config._attn_implementation == NAME and "attention_mask" in kwargs:
        return args, kwargs | {"layer_mask": (kwargs["attention_mask"],)}
    return None


def _hook_layers(model: torch.nn.Module, args: Any) -> None:
    for layer in model.modules():
        has_blocks = hasattr(getattr(layer, "indexer", None), "block_size")
        if has_blocks and _pass_on_mask not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_pass_on_mask, with_kwargs=True)


# transformers checks a model against its own back ends here, and has no hook for others.
_transformers_check = PreTrainedModel.get_correct_attn_implementation


def _check(
    self: PreTrainedModel, requested_attention: str | None, *args: Any, **kwargs: Any
) -> Any:
    if requested_attention == NAME and (objection := _objection(type(self))):
        raise NotImplementedError(
            f'{OP}: {type(self).__name__} {objection}; give it "eager". For a model with several '
            'parts, name each one\'s, as in {"text_config": "aiter_like"}'
        )
    has_blocks = requested_attention == NAME and hasattr(self.config, "index_block_size")
    if has_blocks and _hook_layers not in self._forward_pre_hooks.values():
        self.register_forward_pre_hook(_hook_layers)  # it may have no layers yet
    return _transformers_check(self, requested_attention, *args, **kwargs)


PreTrainedModel.get_correct_attn_implementation = _check
AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, _mask)
