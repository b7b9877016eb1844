"""Checks of what Python must read before a binding checks it."""

import torch
from torch import Tensor


def checked_shape(op: str, name: str, value: object, rank: int) -> torch.Size:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(value).__name__}")
    shape = value.shape
    if len(shape) != rank:
        raise ValueError(f"{op}: {name} must have {rank} axes, got shape {list(shape)}")
    return shape


def require_tensors(op: str, **tensors: tuple[object, int]) -> None:
    """`checked_shape` for several, each given as `name=(value, rank)`."""
    for name, (value, rank) in tensors.items():
        checked_shape(op, name, value, rank)
