"""Rows for the gated activations, in bf16, with Llama 8B's 14,336 results for each token."""

from functools import partial

import torch

from aiter_like.bench import peers
from aiter_like.bench.harness import Row, Workload
from aiter_like.device import best_device
from aiter_like.ops import activation as ops
from aiter_like.testing.activation.cases import assert_activation_matches, run_and_check_quantized

_WIDTH = 14336


def activation(name: str, tokens: int) -> Workload:
    input = torch.randn(tokens, 2 * _WIDTH, dtype=torch.bfloat16, device=best_device())
    out, is_oai = input.new_empty(tokens, _WIDTH), name == "swigluoai"
    run = partial(getattr(ops, f"{name}_and_mul"), input, out)
    return Workload(
        run=run,
        check=lambda: assert_activation_matches(run()[-64:], input[-64:], name, interleaved=is_oai),
        bytes_read=input.nbytes,
        bytes_written=out.nbytes,
        peers=() if is_oai else (peers.flashinfer(f"{name}_and_mul", input, out),),
    )


def quantized(tokens: int) -> Workload:
    input = torch.randn(tokens, 2 * _WIDTH, dtype=torch.bfloat16, device=best_device())
    return Workload(
        run=partial(ops.act_and_mul_quant, input),
        check=partial(run_and_check_quantized, input[-64:]),
        bytes_read=input.nbytes,
        bytes_written=tokens * (_WIDTH + _WIDTH // 32),
    )


ROWS = [
    Row("silu-t16", partial(activation, "silu", 16), time_host=True),
    Row("silu-t4096", partial(activation, "silu", 4096)),
    Row("gelu-t4096", partial(activation, "gelu", 4096)),
    Row("gelu-tanh-t4096", partial(activation, "gelu_tanh", 4096)),
    Row("swigluoai-t4096", partial(activation, "swigluoai", 4096)),
    Row("silu-quant-t4096", partial(quantized, 4096)),
]
