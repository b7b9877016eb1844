"""What the back ends share: modules built at start-up, and a step's faults and schedules."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, TypeVar

import torch
from vllm.platforms import current_platform

from aiter_like import _env
from aiter_like.jit import faults
from aiter_like.jit.build import build_all
from aiter_like.jit.catalog import find_built
from aiter_like.jit.loader import load
from aiter_like.jit.recipe import Recipe
from aiter_like.jit.target import target_for
from aiter_like.ops.attention.variants import DEFINES, checked_variant

T = TypeVar("T")
CACHE_DTYPES = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]


@cache
def load_modules(*families: str, attention: tuple[torch.dtype, int, int] | None = None) -> None:
    """Builds them side by side, so that no request waits for a compiler.

    attention: the dtype, head_dim and value_dim of a variant of that family.
    """
    target = target_for(torch.empty(0, device=current_platform.device_type).device)
    recipes = [Recipe(family, target) for family in families]
    if attention:
        recipes.append(Recipe("attention", target, DEFINES[checked_variant("vLLM", *attention)]))
    missing = [recipe for recipe in recipes if not find_built(recipe)]
    if missing and not _env.flag("AITER_LIKE_DISABLE_JIT"):
        build_all(missing)
    for recipe in recipes:
        load(recipe)


def raise_faults() -> None:
    """A graph's replay calls no op, so each step looks for faults itself. It does not wait."""
    faults.raise_before("vLLM's next step")


class OncePerStep:
    """What a step's layers share, such as a schedule.

    The first layer to need a thing makes it, so a captured graph makes it again in each replay.
    """

    def __init__(self) -> None:
        self._made: dict[Hashable, tuple[object, Any]] = {}

    def get(self, layer: object, key: Hashable, make: Callable[[], T]) -> T:
        """When its maker comes again, another pass over the model has begun, as after a warm-up."""
        if key not in self._made or self._made[key][0] is layer:
            self._made[key] = layer, make()
        return self._made[key][1]

    def clear(self) -> None:
        self._made.clear()
