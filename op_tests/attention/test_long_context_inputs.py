"""The long-context inputs have the properties that they are named for."""

import pytest
import torch

from aiter_like.testing.attention.long_context import long_gqa_arguments, long_mla_arguments
from aiter_like.testing.reference import raw

pytestmark = [pytest.mark.host, pytest.mark.parametrize("is_mla", [False, True])]
KEYS = 4000


def keys_and_weights(kind, is_mla):
    torch.manual_seed(0)
    if is_mla:
        a = long_mla_arguments("cpu", kind, KEYS, 4)
        q, cache = (
            torch.cat([raw(a[name]) for name in names], -1).view(a["q_pe"].dtype)
            for names in (("q_nope", "q_pe"), ("ckv_cache", "kpe_cache"))
        )
        scale = a["ckv_scale"] * a["sm_scale"]
    else:
        a = long_gqa_arguments("cpu", kind, KEYS, 4, kv_heads=1)
        q, cache, scale = a["q"], a["k_cache"][:, :, 0], a["k_scale"] * 128**-0.5
    k = cache.float()[a["page_table"][0]].flatten(0, 1)[:KEYS]
    return k, (q.float() @ k.T * scale * a["q_scale"]).softmax(-1)


def test_flat_scores(is_mla):
    _, weights = keys_and_weights("flat", is_mla)
    assert weights.max() < 2 * weights.min()


def test_half_of_the_weight_is_in_keys_that_underflow_beside_the_dominant_one(is_mla):
    _, weights = keys_and_weights("dominant", is_mla)
    top = weights[..., KEYS // 2]
    assert 0.3 < top.median() < 0.7
    assert (weights / top[..., None]).median() < 2**-10


def test_outlier_channels(is_mla):
    sizes = keys_and_weights("outliers", is_mla)[0].abs().mean(0)
    assert (sizes > 10 * sizes.median()).sum() == 4


def test_the_models_sink_comes_once(is_mla):
    k, weights = keys_and_weights("real", is_mla)
    assert (k == k[0]).all(-1).sum() == 1
    assert weights.mean((0, 1)).argmax() == 0
