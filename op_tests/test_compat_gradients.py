"""Through each adapter that does more than forward a call, inputs that require grad give the usual
result, and a backward pass raises."""

import pytest
import torch

from aiter_like.compat import flash_attn, flash_mla, flashinfer
from aiter_like.compat.aiter import mla as aiter_mla
from aiter_like.testing import assert_same_bits


def indices(like, *values):
    return torch.tensor(values, dtype=torch.int32, device=like.device)


def heads(x):
    """x is [4, 4, 576]."""
    return x[..., :128]


def flash_attention(x):
    q = heads(x)[None]
    return flash_attn.cute.flash_attn_func(q, q, q, learnable_sink=x[0, 0, :4], return_lse=True)


def flash_attention_2(x):
    q = heads(x)[None]
    return flash_attn.flash_attn_with_kvcache(q, q, q, return_softmax_lse=True)


def flashinfer_prefill(x):
    wrapper, q = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(x), heads(x)
    wrapper.plan(indices(x, 0, 4), indices(x, 0, 4), 4, 4, 128, q_data_type=x.dtype)
    return wrapper.run(q, q, q, lse=x.new_empty(4, 4, dtype=torch.float32), return_lse=True)


def flashinfer_mla(x):
    wrapper, parts = flashinfer.BatchMLAPagedAttentionWrapper(x), (x[..., :512], x[..., 512:])
    lists = (indices(x, *each) for each in ([0, 4], [0, 1], [2], [4]))
    wrapper.plan(*lists, 4, 512, 64, 4, True, 0.04, x.dtype, x.dtype)
    return wrapper.run(*parts, *parts, lse=x.new_empty(4, 4, dtype=torch.float32), return_lse=True)


def flashinfer_merge(x, mask=None):
    v, s = heads(x).clone(), x[..., 0].float()
    flashinfer.merge_state_in_place(v, s, x[..., 128:256], x[..., 1].float(), mask)
    return v, s


def flashinfer_masked_merge(x):
    return flashinfer_merge(x, indices(x, 1, 0, 1, 1).bool())


def flash_mla_with_two_kv_heads(x):
    pages = indices(x, [1]), indices(x, 2)
    return flash_mla.flash_mla_with_kvcache(x[None], x.view(4, 2, 2, 576), *pages, 512, None)


def aiter_decode(x):
    lists = (indices(x, *each) for each in ([0, 4], [0, 1], [2], [4]))
    o = x.new_empty(4, 4, 512)
    return aiter_mla.mla_decode_fwd(x, x[:, :, None], o, *lists, 4, return_lse=True)


@pytest.mark.parametrize(
    "call",
    [
        flash_attention,
        flash_attention_2,
        flashinfer_prefill,
        flashinfer_mla,
        flashinfer_merge,
        flashinfer_masked_merge,
        flash_mla_with_two_kv_heads,
        aiter_decode,
    ],
)
def test_a_backward_pass_raises(device, call):
    x = torch.randn(4, 4, 576, device=device).bfloat16()
    expected = call(x)
    for result, value in zip(call(x.requires_grad_()), expected, strict=True):
        assert_same_bits(result.detach(), value)
        with pytest.raises(RuntimeError, match="no backward pass"):
            result.sum().backward(retain_graph=True)
