from collections.abc import Callable
from functools import partial

import torch

import aiter_like
from aiter_like.testing.cache.cases import Arguments
from aiter_like.testing.paged.cases import run_and_check
from aiter_like.testing.quantize import cases, reference
from aiter_like.testing.selftest import Checks


def _exactly(name: str, make: Callable[[], Arguments]) -> None:
    run_and_check(getattr(aiter_like, name), getattr(reference, name), make(), exact=True)


def checks(device: torch.device) -> Checks:
    fnuz = torch.float8_e4m3fnuz
    for name, make in {
        "dynamic_per_group_scaled_quant": partial(cases.group_arguments, device, out_dtype=fnuz),
        "quantize_and_cache_mla": partial(cases.flashmla_arguments, device, "flashmla_v32"),
        "quantize_and_cache_kv": partial(cases.kv_arguments, device, "nvfp4"),
        "indexer_k_quant_and_cache": partial(cases.indexer_arguments, device, tokens=37),
        "cp_gather_indexer_k_quant_cache": partial(cases.gather_arguments, device),
    }.items():
        yield name, partial(_exactly, name, make)
    mxfp4 = partial(cases.flashmla_arguments, device, "mxfp4")
    yield "quantize_and_cache_mla in MXFP4", partial(_exactly, "quantize_and_cache_mla", mxfp4)
    v4 = partial(cases.v4_arguments, device)
    yield "fused_qk_norm_rope_group_quant", lambda: cases.run_and_check_v4(v4(q_dtype=fnuz))
    yield "fused_kv_norm_rope_group_quant", lambda: cases.run_and_check_v4(v4(heads=None))
