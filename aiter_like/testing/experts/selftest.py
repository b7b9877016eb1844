from functools import partial

import torch

from aiter_like.testing.experts.cases import (
    gemm_arguments,
    layer_arguments,
    run_and_check_gemm,
    run_and_check_layer,
)
from aiter_like.testing.indexer.cases import matrix_e4m3
from aiter_like.testing.selftest import Checks


def checks(device: torch.device) -> Checks:
    def layer(tokens: int, dtype: torch.dtype) -> None:
        run_and_check_layer(layer_arguments(device, tokens, dtype, experts=2))

    fp8 = matrix_e4m3(device)
    yield "bf16 experts", partial(layer, 70, torch.bfloat16)
    yield "fp8 experts", partial(layer, 70, fp8)
    yield "fp8 experts, one token", partial(layer, 1, fp8)
    yield "dense fp8 product", lambda: run_and_check_gemm(gemm_arguments(device, 5, 136, 640, fp8))
