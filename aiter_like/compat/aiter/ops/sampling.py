"""`aiter.ops.sampling`, where each threshold is a tensor or None, and a number to use if None.

Importing this also puts the three under `torch.ops.aiter`, unless aiter itself is installed.
"""

from importlib.util import find_spec

import torch
from torch import Tensor

from aiter_like.ops import sampling

__all__ = ["top_k_renorm_probs", "top_k_top_p_sampling_from_probs", "top_p_sampling_from_probs"]


def top_k_renorm_probs(probs: Tensor, maybe_top_k_arr: Tensor | None, top_k_val: int) -> Tensor:
    top_k = top_k_val if maybe_top_k_arr is None else maybe_top_k_arr
    return sampling.top_k_renorm_probs(probs, top_k)


def top_p_sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None,
    maybe_top_p_arr: Tensor | None,
    top_p_val: float,
    deterministic: bool = False,
) -> Tensor:
    top_p = top_p_val if maybe_top_p_arr is None else maybe_top_p_arr
    return sampling.top_p_sampling_from_probs(probs, top_p, indices).int()


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None,
    maybe_top_k_arr: Tensor | None,
    top_k_val: int,
    maybe_top_p_arr: Tensor | None,
    top_p_val: float,
    deterministic: bool = False,
) -> Tensor:
    """aiter applies both filters to the row as it is, which is the "joint" order."""
    top_k = top_k_val if maybe_top_k_arr is None else maybe_top_k_arr
    top_p = top_p_val if maybe_top_p_arr is None else maybe_top_p_arr
    return sampling.top_k_top_p_sampling_from_probs(probs, top_k, top_p, indices, "joint").int()


# aiter would fail to define these names after us. A program may have put this package in its place.
if getattr(find_spec("aiter"), "name", None) != "aiter":
    _library = torch.library.Library("aiter", "FRAGMENT")
    for _op in (top_k_renorm_probs, top_p_sampling_from_probs, top_k_top_p_sampling_from_probs):
        _library.define(_op.__name__ + torch.library.infer_schema(_op, mutates_args=()))
        _library.impl(_op.__name__, _op, "CompositeImplicitAutograd")
