"""The quantising writers beside the installed vLLM's own, byte for byte.

vLLM's writers of NVFP4 and of the indexer's MXFP4 use an instruction that only Blackwell has.
"""

import pytest
import torch

import aiter_like
from aiter_like.testing import assert_same_bits
from aiter_like.testing.paged.reference import slot_places
from aiter_like.testing.quantize import cases
from aiter_like.testing.reference import raw
from op_tests.awkward import cloned

pytestmark = pytest.mark.gpu

SIZE = {"tokens": 4096, "page_size": 64}


def of_vllm(module):
    return pytest.importorskip(f"vllm.{module}")


def write_v32(kv_c, k_pe, cache, slots):
    scale = torch.ones(1, device=cache.device)
    of_vllm("_custom_ops").concat_and_cache_mla(kv_c, k_pe, cache, slots, "fp8_ds_mla", scale)


def write_v4(kv_c, k_pe, cache, slots):
    write = of_vllm("models.deepseek_v41.common.ops.cache_utils").quantize_and_insert_k_cache
    k = kv_c if k_pe is None else torch.cat([kv_c, k_pe], 1)
    write(k, cache.flatten(1), slots, cache.shape[1], bytes_per_token=cache.shape[2])


def write_mxfp4(kv_c, _, cache, slots):
    of_vllm("v1.attention.ops.mxfp4_mla.store").store_mxfp4_mla(kv_c, slots, cache)


@pytest.mark.parametrize(
    ("layout", "write"),
    [
        ("flashmla_v32", write_v32),
        ("flashmla_v4", write_v4),
        ("flashmla_v41", write_v4),
        ("mxfp4", write_mxfp4),
    ],
)
def test_mla(device, layout, write):
    ours = cases.flashmla_arguments(device, layout, **SIZE)
    ours["kv_c"][::7, :128] = 0
    if layout == "flashmla_v4":  # vLLM's scales go on below our least, from an amax of 7 / 256 down
        ours["kv_c"][:, ::64] = 8 / 256
    theirs = ours["kv_cache"].clone()
    write(ours["kv_c"], ours["k_pe"], theirs[:, :, 0], ours["slot_mapping"])
    aiter_like.quantize_and_cache_mla(**ours)
    assert_same_bits(ours["kv_cache"], theirs)


def test_indexer(device):
    ours = cases.indexer_arguments(device, **SIZE)
    theirs = ours["kv_cache"].view(torch.uint8).clone()
    write = of_vllm("_custom_ops").indexer_k_quant_and_cache
    write(ours["k"], theirs, ours["slot_mapping"], 128, "ue8m0")
    aiter_like.indexer_k_quant_and_cache(**ours)
    assert_same_bits(ours["kv_cache"].view(torch.uint8), theirs)


def assert_same_but_for_ties(ours, theirs, quotients):
    """Bytes that differ must be neighbouring codes, with the exact quotient all but midway."""
    differs = raw(ours) != raw(theirs)
    codes = [raw(cache)[differs] for cache in (ours, theirs)]
    ties = sum(code.view(ours.dtype).float() for code in codes).double() / 2
    are_neighbours = (codes[0].int() - codes[1].int()).abs() == 1
    is_tie = are_neighbours & ((quotients[differs] - ties).abs() <= 2**-21 * ties.abs())
    assert is_tie.all(), (
        f"bytes differ away from a tie, at {differs.nonzero()[~is_tie].tolist()[:5]}"
    )


def test_a_scale_for_each_token_and_head(device):
    """vLLM's reciprocal of the scale is approximate, and ours is rounded correctly."""
    module = of_vllm("v1.attention.ops.triton_reshape_and_cache_flash")
    ours = cases.kv_arguments(device, "fp8_per_token_head", **SIZE)
    theirs = cloned(ours)
    module.triton_reshape_and_cache_flash_per_token_head_quant(
        *(theirs[name] for name in ("key", "value", "key_cache", "value_cache")),
        *(theirs[name][..., 0] for name in ("key_scales", "value_scales")),
        theirs["slot_mapping"],
        module.KVQuantMode.FP8_PER_TOKEN_HEAD,
    )
    aiter_like.quantize_and_cache_kv(**ours)
    live, places = slot_places(ours["slot_mapping"], SIZE["page_size"])
    for name in ("key", "value"):
        cache, scales = ours[f"{name}_cache"], ours[f"{name}_scales"]
        assert_same_bits(scales, theirs[f"{name}_scales"])
        quotients = torch.full(cache.shape, torch.nan, dtype=torch.float64, device=device)
        quotients[places] = ours[name][live].double() / scales[places].double()
        assert_same_but_for_ties(cache, theirs[f"{name}_cache"], quotients)
