"""The forward functions of `aiter.ops.rope`.

Inputs are [s, b, heads, d] unless the name says "thd" or "2d". Angles, cosines and sines are
[positions, 1, 1, n], with an entry for each pair if `reuse_freqs_front_part`, and else for each
channel. `rotate_style` is 0 for halves (NeoX) and 1 for neighbours (GPT-J).
"""

from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor

from aiter_like.compat._requests import request_of_each_token
from aiter_like.ops.rope import apply_rope_with_tables

__all__ = [
    "rope_2c_fwd",
    "rope_2c_fwd_inplace",
    "rope_2d_fwd",
    "rope_2d_fwd_inplace",
    "rope_cached_2c_fwd",
    "rope_cached_2c_fwd_inplace",
    "rope_cached_fwd",
    "rope_cached_fwd_inplace",
    "rope_cached_positions_2c_fwd",
    "rope_cached_positions_2c_fwd_inplace",
    "rope_cached_positions_fwd",
    "rope_cached_positions_fwd_inplace",
    "rope_cached_positions_offsets_2c_fwd",
    "rope_cached_positions_offsets_2c_fwd_inplace",
    "rope_cached_positions_offsets_fwd",
    "rope_cached_positions_offsets_fwd_inplace",
    "rope_fwd",
    "rope_fwd_inplace",
    "rope_thd_fwd",
    "rope_thd_fwd_inplace",
]

_STYLE = ["rotate_style", "reuse_freqs_front_part", "nope_first"]


def _rotate_rows(
    inputs: Sequence[Tensor], positions: Tensor, cos: Tensor, sin: Tensor, a: dict[str, Any],
    in_place: bool = False,
) -> list[Tensor]:  # fmt: skip
    """One or two inputs, [tokens, heads, d]."""
    x = inputs[0]
    y: Any = inputs[1] if len(inputs) > 1 else None
    is_neox, is_last = a["rotate_style"] == 0, a["nope_first"]
    cos, sin = (t.flatten(0, -2) for t in (cos, sin))
    cos, sin = (t if t.dtype == x.dtype else t.float() for t in (cos, sin))

    def rotated(pairs: slice, out: Any = None) -> list[Any]:
        c, s = (t[:, pairs] if pairs.step is None else t[:, pairs].clone() for t in (cos, sin))
        both = apply_rope_with_tables(positions, x, y, c, s, is_neox, rotate_last=is_last, out=out)
        return list(both[: len(inputs)])

    if a["reuse_freqs_front_part"]:
        return rotated(slice(None), (x, y) if in_place else None)
    # A pair's two channels may have different angles, so each comes from a rotation of its own.
    width, half = cos.shape[1], cos.shape[1] // 2
    first, second = slice(half), slice(half, None)
    if not is_neox:
        first, second = slice(0, None, 2), slice(1, None, 2)
    results, turning = rotated(first), slice(-width, None) if is_last else slice(width)
    for result, other in zip(results, rotated(second), strict=True):
        result[..., turning][..., second] = other[..., turning][..., second]
    return results


def _positions(x: Tensor, a: dict[str, Any]) -> Tensor:
    if "positions" in a:
        positions: Tensor = a["positions"] + a["offsets"] if "offsets" in a else a["positions"]
        return positions.flatten()
    each = torch.arange(len(x), device=x.device)
    if "cu_seqlens" in a:
        return each.sub_(a["cu_seqlens"][request_of_each_token(a["cu_seqlens"], len(x))])
    return each.repeat_interleave(x.shape[1])


def _rotate_images(op: str, x: Tensor, a: dict[str, Any]) -> list[Tensor]:
    """x is [b, height * width, heads, d]. Half of d turns with the row, half with the column."""
    if x.shape[1] != a["img_height"] * a["img_width"]:
        raise ValueError(
            f"{op}: input must have img_height * img_width = {a['img_height'] * a['img_width']} "
            f"tokens, got shape {list(x.shape)}"
        )
    pixel = torch.arange(x.shape[1], device=x.device).repeat(len(x))
    by_row, by_column = x.flatten(0, 1).chunk(2, -1)
    halves = _rotate_rows([by_row], pixel // a["img_width"], a["cos_h"], a["sin_h"], a)
    halves += _rotate_rows([by_column], pixel % a["img_width"], a["cos_w"], a["sin_w"], a)
    return [torch.cat(halves, -1)]


def _apply(op: str, a: dict[str, Any], in_place: bool) -> Any:
    inputs = [x for name, x in a.items() if name.startswith("input")]
    rank, x = 3 if "cu_seqlens" in a else 4, inputs[0]
    if any(each.dim() != rank or each.shape[:-2] != x.shape[:-2] for each in inputs):
        shapes = " and ".join(str(list(each.shape)) for each in inputs)
        raise ValueError(f"{op}: inputs must have {rank} axes and the same tokens, got {shapes}")
    if a["rotate_style"] not in (0, 1):
        raise ValueError(f"{op}: rotate_style must be 0 or 1, got {a['rotate_style']}")
    if "img_height" in a:
        results = _rotate_images(op, x, a)
    else:
        angles = a["freqs"].float() if "freqs" in a else None
        cos, sin = (a["cos"], a["sin"]) if angles is None else (angles.cos(), angles.sin())
        rows = [each.flatten(0, -3) for each in inputs]
        results = _rotate_rows(rows, _positions(x, a), cos, sin, a, in_place)
    results = [result.view(each.shape) for result, each in zip(results, inputs, strict=True)]
    if in_place:
        for each, result in zip(inputs, results, strict=True):
            each.copy_(result)  # which costs nothing where the rows were a view
        return None
    if a.get("transpose_output"):
        results = [result.transpose(0, 1).contiguous().transpose(0, 1) for result in results]
    return results[0] if len(results) == 1 else tuple(results)


def _function(op: str, names: list[str], may_transpose: bool) -> Callable[..., Any]:
    in_place, kind = op.endswith("_inplace"), Parameter.POSITIONAL_OR_KEYWORD
    parameters = [Parameter(name, kind) for name in names + _STYLE]
    if may_transpose and not in_place:
        parameters.append(Parameter("transpose_output", kind, default=False))
    signature = Signature(parameters)

    def function(*args: Any, **kwargs: Any) -> Any:
        return _apply(op, signature.bind(*args, **kwargs).arguments, in_place)

    function.__name__ = function.__qualname__ = op
    vars(function)["__signature__"] = signature
    return function


def _both(op: str, names: str, may_transpose: bool = True) -> list[Callable[..., Any]]:
    return [_function(each, names.split(), may_transpose) for each in (op, f"{op}_inplace")]


rope_fwd, rope_fwd_inplace = _both("rope_fwd", "input freqs")
rope_2c_fwd, rope_2c_fwd_inplace = _both("rope_2c_fwd", "input_x input_y freqs")
rope_cached_fwd, rope_cached_fwd_inplace = _both("rope_cached_fwd", "input cos sin")
rope_cached_2c_fwd, rope_cached_2c_fwd_inplace = _both(
    "rope_cached_2c_fwd", "input_x input_y cos sin"
)
rope_cached_positions_fwd, rope_cached_positions_fwd_inplace = _both(
    "rope_cached_positions_fwd", "input cos sin positions"
)
rope_cached_positions_2c_fwd, rope_cached_positions_2c_fwd_inplace = _both(
    "rope_cached_positions_2c_fwd", "input_x input_y cos sin positions"
)
rope_cached_positions_offsets_fwd, rope_cached_positions_offsets_fwd_inplace = _both(
    "rope_cached_positions_offsets_fwd", "input cos sin positions offsets"
)
rope_cached_positions_offsets_2c_fwd, rope_cached_positions_offsets_2c_fwd_inplace = _both(
    "rope_cached_positions_offsets_2c_fwd", "input_x input_y cos sin positions offsets"
)
rope_thd_fwd, rope_thd_fwd_inplace = _both("rope_thd_fwd", "input cu_seqlens freqs", False)
rope_2d_fwd, rope_2d_fwd_inplace = _both(
    "rope_2d_fwd", "input cos_h sin_h cos_w sin_w img_height img_width", False
)
