from functools import partial

import torch

from aiter_like.ops import activation as ops
from aiter_like.testing.activation.cases import assert_activation_matches, run_and_check_quantized
from aiter_like.testing.selftest import Checks


def checks(device: torch.device) -> Checks:
    def activate(name: str, dtype: torch.dtype) -> None:
        input = (3 * torch.randn(5, 528, device=device)).to(dtype)
        out = getattr(ops, f"{name}_and_mul")(input)
        assert_activation_matches(out, input, name, interleaved=name == "swigluoai")

    for name in ("silu", "gelu", "gelu_tanh"):
        yield name, partial(activate, name, torch.bfloat16)
    yield "swigluoai in fp16", partial(activate, "swigluoai", torch.float16)
    yield "to fp8", lambda: run_and_check_quantized(torch.randn(5, 512, device=device).bfloat16())
