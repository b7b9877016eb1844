"""FlashMLA's interface, dense and sparse."""

import math

import pytest
import torch

from aiter_like.compat import flash_mla
from aiter_like.compat.flash_mla import flash_mla_interface
from aiter_like.testing.mla.cases import (
    assert_attention_matches,
    expected_mla,
    mla_arguments,
    mla_score_error,
)
from aiter_like.testing.reference import raw
from aiter_like.testing.sparse.cases import (
    PACKED_LAYOUTS,
    as_extra,
    expected_sparse,
    pack,
    sparse_arguments,
)

TENSORS = ("q_nope", "q_pe", "ckv_cache", "kpe_cache")
STATIC = (torch.float8_e4m3fn, "static", 0)


def whole(a, latent, rope):
    parts = [raw(a[name]) for name in (latent, rope) if a[name] is not None]
    return torch.cat(parts, -1).view(a[latent].dtype)


def assert_flash_mla_matches(out, lse, expected):
    """out [tokens, heads, d] and lse [tokens, heads]."""
    assert torch.equal(lse == math.inf, expected[1] == -math.inf)
    assert_attention_matches((out, lse.where(lse < math.inf, -math.inf)), expected[:2])


@pytest.mark.parametrize(("queries", "causal", "rope_dim"), [(1, False, 64), (3, True, 0)])
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_flash_mla_dense(device, queries, causal, rope_dim, kv_heads):
    options = {"page_size": 64, "causal": causal, "rope_dim": rope_dim}
    a = mla_arguments(
        device, [70, 0, 2], [queries] * 3, **options, sm_scale=(512 + rope_dim) ** -0.5
    )
    q, cache = whole(a, *TENSORS[:2]), whole(a, *TENSORS[2:])
    signs = (1, -1)[:kv_heads]  # the second group has the same scores and the opposite values
    out, lse = flash_mla.flash_mla_with_kvcache(
        torch.cat([q * sign for sign in signs], 1).unflatten(0, (3, queries)),
        torch.stack([cache * sign for sign in signs], 2),
        a["page_table"],
        a["kv_lens"],
        512,
        *flash_mla.get_mla_metadata(a["kv_lens"], 16, 1),
        causal=causal,
    )
    assert lse.shape == (3, 16 * kv_heads, queries)
    groups = out.flatten(0, 1).chunk(kv_heads, 1), lse.mT.flatten(0, 1).chunk(kv_heads, 1)
    for sign, group_out, group_lse in zip(signs, *groups, strict=True):
        assert_flash_mla_matches(group_out * sign, group_lse, expected_mla(a))


def test_flash_mla_dense_without_queries(device):
    a = mla_arguments(device, [5], page_size=64)
    q, cache = whole(a, *TENSORS[:2])[:, None][:, :0], whole(a, *TENSORS[2:])[:, :, None]
    out, lse = flash_mla.flash_mla_with_kvcache(q, cache, a["page_table"], a["kv_lens"], 512, None)
    assert (out.shape, lse.shape) == ((1, 0, 16, 512), (1, 16, 0))


@pytest.mark.parametrize("scales", [(0.02, 0.05), (None, None)])
def test_flash_mla_dense_fp8(device, scales):
    a = mla_arguments(device, [70, 0], [2, 2], page_size=64, cache_scaling=STATIC, q_scaling=STATIC)
    descale = [scale and torch.tensor([scale], device=device) for scale in scales]
    q_scale, k_scale = (scale or 1.0 for scale in scales)
    a |= {"q_scale": q_scale, "ckv_scale": k_scale, "kpe_scale": k_scale}
    a["sm_scale"] /= 1024 * q_scale * k_scale
    out, lse = flash_mla.flash_mla_with_kvcache_fp8(
        whole(a, *TENSORS[:2]).unflatten(0, (2, 2)), whole(a, *TENSORS[2:])[:, :, None],
        a["page_table"], a["kv_lens"], 512,
        *flash_mla.get_mla_metadata_dense_fp8(a["kv_lens"], 32, 1), a["sm_scale"], True, *descale,
    )  # fmt: skip
    assert out.dtype == torch.bfloat16
    assert torch.equal(lse[1], torch.full_like(lse[1], math.inf))
    lse = lse.mT.flatten(0, 1).nan_to_num(posinf=-math.inf)
    assert_attention_matches((out.flatten(0, 1), lse), expected_mla(a), mla_score_error(a))


def test_flash_mla_dense_on_a_packed_cache(device):
    a = mla_arguments(device, [70, 9], page_size=64, **PACKED_LAYOUTS["flashmla_v32"])
    cache, out = pack(a, "flashmla_v32"), torch.empty_like(a["q_nope"])[:, None]
    result, lse = flash_mla_interface.flash_mla_with_kvcache(
        whole(a, *TENSORS[:2])[:, None], cache, a["page_table"], a["kv_lens"], 512, None,
        softmax_scale=a["sm_scale"], is_fp8_kvcache=True, out=out, enable_batch_invariant=True,
    )  # fmt: skip
    assert result is out
    assert_flash_mla_matches(out[:, 0], lse[..., 0], expected_mla(a))


def test_flash_mla_sparse_metadata_serves_any_shapes(device):
    metadata = flash_mla.get_mla_metadata()[0]
    for tokens, entries in ((2, 300), (3, 70), (2, 70), (2, 300)):
        a = sparse_arguments(device, tokens, entries, **PACKED_LAYOUTS["flashmla_v32"])
        a["slots"][0] = -1
        out, lse = flash_mla.flash_mla_with_kvcache(
            whole(a, *TENSORS[:2])[:, None], pack(a, "flashmla_v32"), None, None, 512, metadata,
            softmax_scale=a["sm_scale"], is_fp8_kvcache=True, indices=a["slots"][:, None],
        )  # fmt: skip
        assert_flash_mla_matches(out[:, 0], lse[..., 0], expected_sparse(a))


@pytest.mark.parametrize(("width", "sizes"), [(576, "656 or 352"), (512, "584 or 528 or 288")])
def test_flash_mla_refuses_an_unknown_entry_size(device, width, sizes):
    q = torch.zeros(1, 1, 16, width, dtype=torch.bfloat16, device=device)
    cache = torch.zeros(1, 64, 1, 272, dtype=torch.uint8, device=device)
    with pytest.raises(ValueError, match=f"k_cache must have entries of {sizes} bytes, got 272"):
        flash_mla.flash_mla_with_kvcache(
            q, cache, None, None, 512, None, is_fp8_kvcache=True, indices=q[..., 0, :1].int()
        )


@pytest.mark.parametrize(
    "layouts",
    [("v32", "v32"), ("v32_fp4", "v32_fp4"), ("v4", "v4"), ("v41", "v41"), ("v41", "v41_fp4")],
    ids="+".join,
)
def test_flash_mla_sparse_decode(device, layouts):
    names = [f"flashmla_{name}" for name in layouts]
    a, second = (
        sparse_arguments(device, 4, entries, **PACKED_LAYOUTS[name])
        for entries, name in zip((20, 70), names, strict=True)
    )
    caches = pack(a, names[0]), pack(second, names[1])
    lens = torch.tensor([[0, 11], [0, 66]], dtype=torch.int32, device=device)
    a["slot_lens"], second["slot_lens"] = lens.repeat_interleave(2, 1)
    a |= {"extra": as_extra(second), "sinks": torch.randn(16, device=device)}
    out, lse = flash_mla.flash_mla_with_kvcache(
        whole(a, *TENSORS[:2]).unflatten(0, (2, 2)), caches[0], None, None, 512,
        *flash_mla.get_mla_metadata(), a["sm_scale"], False, True, a["slots"].view(2, 2, -1),
        a["sinks"], caches[1], second["slots"].view(2, 2, -1), *lens,
    )  # fmt: skip
    assert_flash_mla_matches(out.flatten(0, 1), lse.mT.flatten(0, 1), expected_sparse(a))


@pytest.mark.parametrize("rope_dim", [0, 64])
def test_flash_mla_sparse_prefill_skips_slots_past_the_keys(device, rope_dim):
    a = sparse_arguments(device, 3, 70, ragged=True, rope_dim=rope_dim)
    a["slots"][1] = -1
    kv = whole(a, *TENSORS[2:]).flatten(0, 1)[:, None]
    indices = a["slots"].where(a["slots"] >= 0, len(kv))[:, None]
    out, max_logits, lse = flash_mla.flash_mla_sparse_fwd(
        whole(a, *TENSORS[:2]), kv, indices, a["sm_scale"], topk_length=a["slot_lens"]
    )
    assert_flash_mla_matches(out, lse, expected := expected_sparse(a))
    torch.testing.assert_close(max_logits.double(), expected[2], rtol=2e-5, atol=1e-4)


def test_flash_mla_refuses_sparse_options_without_indices(device):
    q, cache = torch.zeros(1, 1, 16, 576, device=device), torch.zeros(1, 64, 1, 576, device=device)
    with pytest.raises(NotImplementedError, match="without indices: attn_sink"):
        flash_mla.flash_mla_with_kvcache(q, cache, None, None, 512, None, attn_sink=q[0, 0, :, 0])
