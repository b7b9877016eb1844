"""Random layers and products, and their comparison with the reference."""

from typing import Any

import torch
from torch import Tensor

from aiter_like.ops.moe.experts import gemm_fp8, moe_experts
from aiter_like.testing.experts import reference
from aiter_like.testing.reference import raw

Arguments = dict[str, Any]


def random_weights(
    device: torch.device, shape: tuple[int, int, int], dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Matrices that keep a row's size. In fp8 their blocks' scales differ by up to four times."""
    experts, rows, columns = shape
    w = torch.empty(shape, dtype=dtype, device=device)
    deviation = 32 if w.itemsize == 1 else columns**-0.5
    for part in w.split(max(1, (1 << 27) // (rows * columns))):
        part.copy_(torch.empty(part.shape, device=device).normal_(0, deviation).clamp_(-240, 240))
    if w.itemsize > 1:
        return w, None
    spread = torch.rand(experts, -(-rows // 128), columns // 128, device=device) * 2 - 1
    return w, spread.exp2() / (32 * columns**0.5)


def random_rows(device: torch.device, rows: int, width: int) -> Tensor:
    """Each run of 128 has its own size, so that a wrong scale shows."""
    sizes = (torch.rand(rows, -(-width // 128), device=device) * 2 - 1).exp2()
    return torch.randn(rows, width, device=device) * sizes.repeat_interleave(128, 1)[:, :width]


def layer_weights(
    device: torch.device, experts: int, hidden: int, inner: int, dtype: torch.dtype
) -> Arguments:
    w1, w1_scale = random_weights(device, (experts, 2 * inner, hidden), dtype)
    w2, w2_scale = random_weights(device, (experts, hidden, inner), dtype)
    return {"w1": w1, "w2": w2, "w1_scale": w1_scale, "w2_scale": w2_scale}


def layer_arguments(
    device: torch.device,
    tokens: int,
    dtype: torch.dtype,
    *,
    experts: int = 4,
    top_k: int = 2,
    hidden: int = 256,
    inner: int = 128,
    x_dtype: torch.dtype = torch.bfloat16,
    biases: bool = False,
    **options: Any,
) -> Arguments:
    """`dtype` is the weights', and `x_dtype` counts only if that is fp8."""
    x = random_rows(device, tokens, hidden).to(x_dtype if dtype.itemsize == 1 else dtype)
    scores = torch.rand(tokens, options.get("num_experts", experts), device=device)
    weights, ids = scores.topk(top_k)
    a = {"x": x, "weights": weights, "expert_ids": ids.int()}
    if biases:
        a["w1_bias"], a["w2_bias"] = (torch.randn(experts, n).to(x) for n in (2 * inner, hidden))
    return a | layer_weights(device, experts, hidden, inner, dtype) | options


def gemm_arguments(device: torch.device, m: int, n: int, k: int, dtype: torch.dtype) -> Arguments:
    a, a_scale = reference.quantize_rows(random_rows(device, m, k), dtype)
    b, b_scale = random_weights(device, (1, n, k), dtype)
    assert b_scale is not None
    return {"a": a, "a_scale": a_scale, "b": b[0], "b_scale": b_scale[0]}


def some_tokens(a: Arguments, tokens: Tensor) -> Arguments:
    names = a.keys() & {"x", "x_scale", "weights", "expert_ids", "a", "a_scale"}
    return a | {name: raw(a[name])[tokens].view(a[name].dtype) for name in names}


def _assert_rows_within(actual: Tensor, expected: Tensor, limit: float) -> None:
    errors = (actual.double() - expected).norm(dim=1)
    wrong = ~(errors <= limit * expected.norm(dim=1))
    assert not wrong.any(), (
        f"{int(wrong.sum())} rows, the first of them {int(wrong.nonzero()[0])}, are off by up to "
        f"{(errors / expected.norm(dim=1))[wrong].max():.3g}"
    )


def assert_layer_matches(actual: Tensor, a: Arguments) -> None:
    """Each row is near the reference that rounds alike, and all are as near as that to float64.

    In fp8 a sum's last bits can move an activation by a whole step, which is an eighth of it.
    """
    alike, exact = reference.moe_experts(**a, rounds_to=actual.dtype), reference.moe_experts(**a)
    _assert_rows_within(
        actual, alike, 0.06 if a["w1"].itemsize == 1 else torch.finfo(actual.dtype).eps
    )
    ours, theirs = ((x.to(actual.dtype).double() - exact).norm() for x in (actual, alike))
    assert ours <= 1.1 * theirs, f"the error is {ours / theirs:.3g} times that of rounding alone"


def assert_gemm_matches(actual: Tensor, a: Arguments) -> None:
    _assert_rows_within(actual, reference.gemm_fp8(**a), torch.finfo(actual.dtype).eps / 2 + 2**-11)


def run_and_check_layer(a: Arguments) -> None:
    assert_layer_matches(moe_experts(**a), a)


def run_and_check_gemm(a: Arguments) -> None:
    assert_gemm_matches(gemm_fp8(**a), a)
