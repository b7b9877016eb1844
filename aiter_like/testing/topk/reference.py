"""The reference for aiter_like.ops.topk: a stable sort."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def top_k(
    input: Tensor,
    k: int,
    sorted: bool = False,
    *,
    tie_break: int = 0,
    lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int = 1,
    index_dtype: torch.dtype = torch.int64,
) -> tuple[Tensor, Tensor]:
    input = pad(input, (0, max(k - input.shape[1], 0)))
    rows, width = input.shape
    positions = torch.arange(width, device=input.device).expand(rows, width)
    if tie_break == 2:
        positions = positions.flip(1)
    # In float64, NaN and what lies past a row's length each get a place outside the real scores.
    keys = input.gather(1, positions).double().nan_to_num(nan=1e300, posinf=1e200, neginf=-1e200)
    if lengths is not None:
        live = positions < lengths[:, None]
        keys, positions = keys.where(live, -1e300), positions.where(live, width)
    chosen = positions.gather(1, (keys + 0).argsort(dim=1, descending=True, stable=True)[:, :k])
    if not sorted:
        chosen = chosen.sort(1).values
    found = chosen < width
    chosen = chosen.where(found, 0)
    values = input.gather(1, chosen).masked_fill(~found, -torch.inf)
    if page_table is not None:
        pages = page_table.long().gather(1, chosen // page_size)
        chosen, found = pages * page_size + chosen % page_size, found & (pages >= 0)
    return values, chosen.where(found, -1).to(index_dtype)
