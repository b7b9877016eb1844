"""The expert layer, and the dense product that shares its kernel. See docs/ops/experts.md."""

import torch
from torch import Tensor

from aiter_like.jit.decorator import compile_ops
from aiter_like.ops.activation import Activation, is_interleaved
from aiter_like.ops.checks import checked_shape


@compile_ops("experts", mutates=("out",), in_place=[("out", "x")])
def _moe_experts(
    x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, expert_ids: Tensor, x_scale: Tensor | None,
    w1_scale: Tensor | None, w2_scale: Tensor | None, w1_bias: Tensor | None,
    w2_bias: Tensor | None, activation: str, alpha: float | None, limit: float | None,
    interleaved: bool, first_expert: int, num_experts: int | None, expert_map: Tensor | None,
    out: Tensor,
) -> None: ...  # fmt: skip


def moe_experts(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    weights: Tensor,
    expert_ids: Tensor,
    *,
    x_scale: Tensor | None = None,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    activation: Activation = "silu",
    alpha: float | None = None,
    limit: float | None = None,
    interleaved: bool | None = None,
    first_expert: int = 0,
    num_experts: int | None = None,
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Each token's weighted sum over its experts of `w2 @ (act(gate @ x) * (up @ x))`.

    Each product is rounded to 16 bits. With fp8 weights, its input is first quantised in groups of
    128. The sum is in fp32, in the order of `expert_ids`.

    x: [tokens, hidden], bf16 or fp16. With fp8 weights it may have their dtype instead, and then
        `x_scale` is fp32 [tokens, hidden / 128].
    w1, w2: [experts, 2 I, hidden], gate rows first, and [experts, hidden, I], for up to 1,024
        experts. They have x's dtype, with hidden and I multiples of 8, or either e4m3 format, with
        multiples of 128.
    weights: [tokens, top_k], fp32, bf16 or fp16.
    expert_ids: [tokens, top_k], int32 or int64. A negative id adds nothing, and nor does another
        rank's expert. An id from `num_experts` on is a fault, and adds nothing.
    w1_scale, w2_scale: for fp8 weights, an fp32 factor for each block of 128 x 128.
    w1_bias, w2_bias: [experts, 2 I] and [experts, hidden], of `out`'s dtype.
    activation: "silu", "gelu", "gelu_tanh", or gpt-oss's "swigluoai", as in `swigluoai_and_mul`.
    alpha: the slope of the sigmoid, by default 1 for "silu" and 1.702 for "swigluoai".
    limit: clamps the gate from above, and the up value from both sides. For "swigluoai" it is 7 by
        default.
    interleaved: whether gate and up rows alternate. "swigluoai" needs it said.
    first_expert, num_experts: the weights are those of the experts from `first_expert` on, among
        the model's `num_experts`. By default they are the whole model's.
    expert_map: in place of those, for any placement: [num_experts], int32 or int64, with each
        expert's place in `w1`, or a negative one if it is another rank's.
    out: like `x`, and may be `x`. For an fp8 `x` it is bf16 or fp16, by default bf16.
    """
    if out is None:
        shape = checked_shape("moe_experts", "x", x, 2)
        out = x.new_empty(shape, dtype=torch.bfloat16 if x.dtype.itemsize == 1 else x.dtype)
    _moe_experts(
        x, w1, w2, weights, expert_ids, x_scale, w1_scale, w2_scale, w1_bias, w2_bias, activation,
        alpha, limit, is_interleaved("moe_experts", activation, interleaved), first_expert,
        num_experts, expert_map, out,
    )  # fmt: skip
    return out


@compile_ops("experts", mutates=("out",))
def _gemm_fp8(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, out: Tensor
) -> None: ...


def gemm_fp8(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`a @ b.T` for block-scaled fp8, as in a linear layer of DeepSeek-V3.

    a: [M, K], either e4m3 format, with K a multiple of 128. Rows may be strided.
    a_scale: fp32 [M, K / 128], with any strides.
    b: [N, K], of a's dtype, with N a multiple of 8.
    b_scale: fp32 [ceil(N / 128), K / 128], with any strides.
    bias: [N], of `out`'s dtype. It is added to the rounded product.
    out: [M, N], bf16 or fp16, by default bf16.
    """
    if out is None:
        m, n = checked_shape("gemm_fp8", "a", a, 2)[0], checked_shape("gemm_fp8", "b", b, 2)[0]
        out = a.new_empty((m, n), dtype=torch.bfloat16)
    _gemm_fp8(a, a_scale, b, b_scale, bias, out)
    return out
