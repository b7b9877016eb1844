"""The quantising writers beside the installed vLLM's own, byte for byte.

vLLM's writers of NVFP4 and of the indexer's MXFP4 use an instruction that only Blackwell has.
"""

import pytest
import torch

import aiter_like
from aiter_like.testing import assert_same_bits
from aiter_like.testing.quantize import cases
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


def test_a_scale_for_each_token_and_head(device):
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
    for name in ("key_scales", "value_scales", "key_cache", "value_cache"):
        assert_same_bits(ours[name], theirs[name])
