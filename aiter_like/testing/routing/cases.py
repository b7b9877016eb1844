"""Models' routers, and the comparison with the reference."""

from typing import Any

import torch

from aiter_like.ops.moe.routing import moe_route
from aiter_like.testing.routing import reference

# Experts, whether there is a bias, and the other arguments.
ROUTERS: dict[str, tuple[int, bool, dict[str, Any]]] = {
    "mixtral": (8, False, {"top_k": 2}),
    "qwen3": (128, False, {"top_k": 8}),
    "deepseek-v2": (160, False, {"top_k": 6, "groups": 8, "top_groups": 3, "renormalize": False}),
    "deepseek-v3": (
        256,
        True,
        {"top_k": 8, "scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5},
    ),
    "kimi-k2": (384, True, {"top_k": 8, "scoring": "sigmoid", "scale": 2.827}),
}


def router_arguments(
    device: torch.device, model: str, tokens: int, dtype: torch.dtype = torch.float32
) -> dict[str, Any]:
    experts, has_bias, options = ROUTERS[model]
    return options | {
        "logits": torch.randn(tokens, experts, device=device).to(dtype),
        "bias": 0.01 * torch.randn(experts, device=device) if has_bias else None,
    }


def run_and_check_routing(a: dict[str, Any]) -> None:
    """Sums with a bias are rounded, so one token in a thousand may break a near tie otherwise."""
    (weights, ids), (expected_weights, expected_ids) = moe_route(**a), reference.moe_route(**a)
    agrees = (ids == expected_ids).all(1)
    allowed = 0 if a.get("bias") is None else len(ids) // 1000
    assert (~agrees).sum() <= allowed, f"tokens {(~agrees).nonzero()[:5, 0].tolist()} chose others"
    torch.testing.assert_close(
        weights[agrees].double(), expected_weights[agrees], rtol=1e-5, atol=0
    )
