"""Where a wrapper keeps its plan's index tensors: for graphs, always at the same addresses."""

from collections.abc import Mapping
from itertools import combinations

import torch
from torch import Tensor

_MAY_BE_SHORTER = ("page_table", "kv_indices", "mask")


def _bytes(buffer: Tensor) -> range:
    size = buffer.nbytes if buffer.is_contiguous() else buffer.itemsize  # others may interleave
    return range(buffer.data_ptr(), buffer.data_ptr() + size)


def fill(
    op: str, buffers: Mapping[str, Tensor], tensors: Mapping[str, Tensor], non_blocking: bool
) -> None:
    """Writes each tensor to the start of the buffer with its name, or refuses and writes none."""
    for name, new in tensors.items():
        room = len(buffers[name])
        if len(new) > room or (len(new) < room and name not in _MAY_BE_SHORTER):
            raise ValueError(f"{op}: {name} must fit its buffer of {room} entries, got {len(new)}")
    spans = {name: _bytes(buffers[name]) for name in tensors}
    for (a, first), (b, second) in combinations(spans.items(), 2):
        if max(first.start, second.start) < min(first.stop, second.stop) and not (
            first == second and torch.equal(tensors[a].cpu(), tensors[b].cpu())
        ):
            raise ValueError(
                f"{op}: the buffer of {a} must not overlap that of {b}, since both are written, "
                "but they share memory"
            )
    for name, new in tensors.items():
        buffers[name][: len(new)].copy_(new, non_blocking=non_blocking)
