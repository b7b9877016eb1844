"""Tells autograd about an op's writes, so that a backward pass through them raises."""

from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta, _set_creation_meta
from torch.autograd.grad_mode import _unsafe_preserve_version_counter

_library = torch.library.Library("aiter_like", "FRAGMENT")


def _refuse(grad: Tensor, op: str) -> Tensor:
    raise RuntimeError(f"{op} is an inference op: it has no backward pass")


# An op, because torch.compile traces the backward pass even if only the forward one will run.
_library.define("refuse_gradient(Tensor grad, str op) -> Tensor")
_library.impl("refuse_gradient", _refuse, "CompositeExplicitAutograd")
_library.impl("refuse_gradient", lambda grad, op: grad.new_empty((), dtype=torch.float32), "Meta")


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, written: Tensor, op: str, *sources: Tensor) -> Tensor:
        ctx.op, ctx.shapes = op, [tensor.shape for tensor in (written, *sources)]
        ctx.mark_dirty(written)
        return written

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refused = torch.ops.aiter_like.refuse_gradient(grads[0], ctx.op)
        first, *others = (refused.expand(shape) for shape in ctx.shapes)
        return first, None, *others


def record_writes(op: str, written: list[Tensor], tensors: list[Tensor]) -> None:
    """Bumps the versions of `written`, and makes them depend on all of an op's `tensors`."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        bases = [tensor if tensor._base is None else tensor._base for tensor in written]
        if any(base.is_leaf and base.requires_grad for base in bases):
            raise RuntimeError(
                f"{op}: cannot write a leaf tensor that requires grad, or a view of one: "
                "call it under torch.no_grad()"
            )
        usable = [_usable(op, tensor, bases) for tensor in tensors]
        sources = [tensor for tensor in usable if tensor.requires_grad]
        for base in bases:
            if base.is_floating_point() and not base.is_inference():
                _Write.apply(base, op, *(source for source in sources if source is not base))
    torch.autograd.graph.increment_version(written)


def _usable(op: str, tensor: Tensor, bases: list[Tensor]) -> Tensor:
    """`tensor`, or its base if autograd can no longer use it.

    Once their base is written, torch refuses the views from `split` or `unbind`, and those made
    under `no_grad`, since it would have to replace their backward pass. None will run here.
    """
    base = tensor._base
    if base is None or _get_creation_meta(tensor) == CreationMeta.IN_CUSTOM_FUNCTION:
        return tensor
    if not tensor.output_nr:
        _set_creation_meta(tensor, CreationMeta.DEFAULT)
        return tensor
    try:
        _ = tensor.grad_fn
    except RuntimeError:
        return base
    if any(base is other for other in bases):
        # A later output of `split` gets a new history only by being marked itself. Its siblings
        # must not notice yet.
        _set_creation_meta(tensor, CreationMeta.DEFAULT)
        with _unsafe_preserve_version_counter(tensor):
            _Write.apply(tensor, op)
    return tensor


# The form that a trace can hold. It leaves nothing in the compiled graph.
_library.define("record_writes(str op, Tensor(a!)[] written, Tensor[] tensors) -> ()")
_library.impl("record_writes", record_writes, "CompositeImplicitAutograd")
trace_writes = torch.ops.aiter_like.record_writes.default
