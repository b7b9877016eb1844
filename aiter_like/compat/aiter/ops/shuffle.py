"""`aiter.ops.shuffle`."""

from torch import Tensor

from aiter_like.compat._unsupported import refuse_unless_default

__all__ = ["shuffle_weight"]


def shuffle_weight(x: Tensor, layout: tuple[int, int] = (16, 16), use_int4: bool = False) -> Tensor:
    """The weights in the order that `fused_moe` reads, which for every `layout` is their own."""
    refuse_unless_default("shuffle_weight", use_int4=(use_int4, False))
    return x.contiguous()
