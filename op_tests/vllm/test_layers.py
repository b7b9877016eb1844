"""What an engine on a CPU never does: padded and replayed batches, drafts, and ROCm's hooks."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode
from vllm.v1.worker.gpu.sample.sampler import Sampler

from aiter_like.integrations.vllm import gqa, sampling
from aiter_like.integrations.vllm.gqa import GqaBackend, GqaImpl, GqaMetadataBuilder
from aiter_like.jit import faults

HEADS, KV_HEADS, D, PAGE = 4, 2, 64, 16
FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _in_vllm():
    with set_current_vllm_config(VllmConfig()):
        yield


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def batch_of(query_lens, kv_lens, tokens, causal=True):
    """Each request has four pages of its own."""
    starts = torch.tensor([0, *query_lens]).cumsum(0).int()
    pages = torch.arange(4 * len(kv_lens), dtype=torch.int32).view(-1, 4)
    return CommonAttentionMetadata(
        starts, starts, torch.tensor(kv_lens, dtype=torch.int32), len(kv_lens), tokens,
        max(query_lens), 4 * PAGE, pages, torch.full((tokens,), -1), causal,
    )  # fmt: skip


def metadata_of(batch):
    return GqaMetadataBuilder(None, [], None, torch.device("cpu")).build(0, batch)


def expected_of(q, cache, batch, window=1000, slopes=0.0, sinks=-torch.inf):
    """`cache` holds real values, in vLLM's layout."""
    out, starts = torch.zeros(q.shape), batch.query_start_loc.tolist()
    for i, length in enumerate(batch.seq_lens.tolist()):
        rows = cache[batch.block_table_tensor[i]].transpose(0, 1).flatten(1, 2)[:, :length]
        k, v = rows.float().repeat_interleave(HEADS // KV_HEADS, 0).chunk(2, -1)
        own = q[starts[i] : starts[i + 1]].float().transpose(0, 1)
        ahead = torch.arange(length) - torch.arange(length - own.shape[1], length)[:, None]
        scores = own @ k.mT * D**-0.5 - torch.as_tensor(slopes).view(-1, 1, 1) * ahead.abs()
        is_hidden = (ahead.abs() >= window) | ((ahead > 0) & batch.causal)
        weights = scores.masked_fill(is_hidden, -torch.inf).exp()
        total = weights.sum(-1, keepdim=True) + torch.as_tensor(sinks).view(-1, 1, 1).float().exp()
        out[starts[i] : starts[i + 1]] = (weights / total @ v).transpose(0, 1)
    return out


def attend(impl, q, cache, metadata, layer=None):
    out = torch.full(q.shape, torch.nan, dtype=torch.bfloat16)
    return impl.forward(layer, q, None, None, cache, metadata, out).float()


def assert_near(found, expected):
    torch.testing.assert_close(found.float(), expected.float(), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("query_lens", "kv_lens", "tokens"),
    [([1, 1, 0, 0], [50, 7, 0, 0], 4), ([3, 3, 0], [50, 7, 0], 9), ([1, 21, 0], [50, 30, 0], 24)],
    ids=["decode", "drafts", "mixed"],
)
def test_batches_padded_for_a_graph(query_lens, kv_lens, tokens, causal):
    sinks, slopes = randn(HEADS), [0.5, 0.2, 0.1, 0.0]
    impl = GqaImpl(HEADS, D, D**-0.5, KV_HEADS, slopes, sliding_window=12, sinks=sinks)
    q, cache = randn(tokens, HEADS, D), randn(16, KV_HEADS, PAGE, 2 * D)
    batch = batch_of(query_lens, kv_lens, tokens, causal)
    found = attend(impl, q, cache, metadata_of(batch))
    assert_near(found, expected_of(q, cache, batch, 12, slopes, sinks))


@pytest.mark.parametrize(("name", "dtype"), [("fp8", FP8), ("fp8_e5m2", torch.float8_e5m2)])
def test_fp8_caches_with_a_scale_for_each_head(name, dtype):
    impl = GqaImpl(HEADS, D, D**-0.5, KV_HEADS, kv_cache_dtype=name)
    layer = SimpleNamespace(_k_scale=torch.tensor([0.5, 2.0]), _v_scale=torch.tensor([4.0, 0.25]))
    q, k, v = randn(20, HEADS, D), randn(20, KV_HEADS, D), randn(20, KV_HEADS, D)
    cache = torch.zeros(4, KV_HEADS, PAGE, 2 * D, dtype=torch.uint8)
    impl.do_kv_cache_update(layer, k, v, cache, torch.arange(20))
    scales = torch.stack((layer._k_scale, layer._v_scale), 1).repeat_interleave(D, 1)[:, None]
    real = cache.view(dtype).float() * scales
    written = real.transpose(1, 2).flatten(0, 1)[:20]
    torch.testing.assert_close(written, torch.cat((k, v), -1).float(), atol=0.01, rtol=0.125)
    batch = batch_of([20], [20], 20)
    assert_near(attend(impl, q, cache, metadata_of(batch), layer), expected_of(q, real, batch))


def scaled_cache_of(name, pages, head_size=D, value_size=D, is_hnd=True):
    """Bytes that read as NaN, in the shape that vLLM gives the layer."""
    spec = GqaBackend.customize_spec(
        AttentionSpec(
            block_size=PAGE, num_kv_heads=KV_HEADS, head_size=head_size, head_size_v=value_size,
            dtype=torch.uint8, kv_quant_mode=get_kv_quant_mode(name),
        )
    )  # fmt: skip
    shape = pages, spec.num_heads, PAGE, spec.state_content_size_bytes
    order = (0, 1, 2, 3) if is_hnd else (0, 2, 1, 3)
    return torch.empty_permuted(shape, order, dtype=torch.uint8).fill_(255)


def read_back(name, cache, layer, widths=(D, D)):
    """Keys and values as [tokens, kv_heads, width], decoded from the bytes with torch alone."""
    if name == "nvfp4":
        sizes = [KV_HEADS * PAGE * width // n for width in widths for n in (2, 16)]
        fields = [x.view(len(x), KV_HEADS, PAGE, -1) for x in cache.flatten(1).split(sizes, 1)]
        numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]) * torch.tensor([[1], [-1]])
        sides = [
            numbers.flatten()[torch.stack((codes & 15, codes >> 4), -1).flatten(-2).long()]
            * scales.view(FP8).float().repeat_interleave(16, -1)
            * scale.view(-1, 1, 1)
            for codes, scales, scale in (
                (*fields[:2], layer._k_scale),
                (*fields[2:], layer._v_scale),
            )
        ]
    else:
        k, k_scales, v, v_scales = cache.split([widths[0], 4, widths[1], 4], -1)
        sides = [
            codes.view(FP8).float() * scales.view(torch.float32)
            for codes, scales in ((k, k_scales), (v, v_scales))
        ]
    return [side.transpose(1, 2).flatten(0, 1) for side in sides]


def assert_rounded(name, found, exact):
    """On normal numbers, NVFP4's relative error is 9.5% and e4m3's is 2.6%."""
    assert (found - exact).norm() < (0.11 if name == "nvfp4" else 0.03) * exact.float().norm()


@pytest.mark.parametrize("is_hnd", [True, False])
@pytest.mark.parametrize(("name", "widths"), [("nvfp4", (D, D)), ("fp8_per_token_head", (D, 32))])
def test_caches_with_scales_of_their_own(name, widths, is_hnd):
    impl = GqaImpl(HEADS, D, D**-0.5, KV_HEADS, kv_cache_dtype=name)
    layer = SimpleNamespace(_k_scale=torch.tensor([0.5, 2.0]), _v_scale=torch.tensor([4.0, 0.25]))
    batch = batch_of([20], [20], 20)
    for pages in (4, 5):  # vLLM may give a layer another cache
        q, k, v = randn(20, HEADS, D), *(randn(20, KV_HEADS, width) for width in widths)
        cache = scaled_cache_of(name, pages, *widths, is_hnd)
        impl.do_kv_cache_update(layer, k, v, cache, torch.arange(20))
        stored = [side[:20] for side in read_back(name, cache, layer, widths)]
        assert_rounded(name, torch.cat(stored, -1), torch.cat((k, v), -1))
        out = impl.forward(layer, q, k, v, cache, metadata_of(batch), randn(20, HEADS, widths[1]))
        heads_first = (x.float().transpose(0, 1) for x in (q, *stored))
        expected = scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
        assert_near(out, expected.transpose(0, 1))


def test_values_narrower_than_keys():
    impl, layer = (
        GqaImpl(HEADS, D, D**-0.5, KV_HEADS),
        SimpleNamespace(_k_scale=None, _v_scale=None),
    )
    q, k, v = randn(20, HEADS, D), randn(20, KV_HEADS, D), randn(20, KV_HEADS, D // 2)
    cache, batch = randn(4, KV_HEADS, PAGE, D + D // 2), batch_of([20], [20], 20)
    impl.do_kv_cache_update(layer, k, v, cache, torch.arange(20))
    out = impl.forward(layer, q, k, v, cache, metadata_of(batch), randn(20, HEADS, D // 2))
    heads_first = (x.float().transpose(0, 1) for x in (q, k, v))
    expected = scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    assert_near(out, expected.transpose(0, 1))


def test_start_up_loads_the_module_for_each_layers_values(monkeypatch):
    loaded = []
    monkeypatch.setattr(GqaBackend, "get_name", lambda: "CUSTOM")  # known without the plug-in
    monkeypatch.setattr(gqa, "load_modules", lambda *_, attention: loaded.append(attention[1:]))
    layers = [
        Attention(HEADS, 192, 1.0, prefix=f"layers.{i}", attn_backend=GqaBackend, head_size_v=width)
        for i, width in enumerate([128, None])
    ]
    for layer in layers:
        layer.process_weights_after_loading()
    assert loaded == [(192, 128), (192, 192)]


def test_batch_invariance(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    impl = GqaImpl(HEADS, D, D**-0.5, KV_HEADS)
    q, cache = randn(23, HEADS, D), randn(8, KV_HEADS, PAGE, 2 * D)
    prefill = attend(impl, q, cache, metadata_of(batch_of([21, 2], [60, 9], 23)))
    decode = attend(impl, q[20:21], cache, metadata_of(batch_of([1], [60], 1)))
    assert torch.equal(decode[0], prefill[20])


def test_each_pass_over_the_model_plans_once(calls):
    """A warm-up and its capture may share metadata, and so do the steps of a draft."""
    first, second = (GqaImpl(HEADS, D, D**-0.5, KV_HEADS) for _ in range(2))
    q, cache = randn(2, HEADS, D), randn(8, KV_HEADS, PAGE, 2 * D)
    metadata = metadata_of(batch := batch_of([1, 1], [31, 7], 2))
    for passes, layers in enumerate([(first, second), (first, second), (second,)], 1):
        batch.seq_lens.add_(1)
        if layers[0] is second:  # a draft whose steps have a layer each
            GqaMetadataBuilder.update_draft_decode_metadata(None, metadata)
        for impl in layers:
            assert_near(attend(impl, q, cache, metadata), expected_of(q, cache, batch))
        assert calls["plan_gqa_attention"] == passes


def test_a_fault_in_a_replay_stops_the_next_step():
    batch = batch_of([1], [40], 1)
    batch.block_table_tensor[0, 1] = 99
    impl = GqaImpl(HEADS, D, D**-0.5, KV_HEADS)
    attend(impl, randn(1, HEADS, D), randn(4, KV_HEADS, PAGE, 2 * D), metadata_of(batch))
    own = faults.own_word()  # a CPU has no graphs, so move the report to where a replay leaves it
    faults.words[faults.GRAPHS], faults.words[own] = faults.words[own], 0
    with pytest.raises(IndexError, match=r"paged_attention: page_table.*graph's replay"):
        metadata_of(batch)


@pytest.mark.parametrize("hook", ["rope", "norm and rope", "norm and mrope"])
@pytest.mark.parametrize("name", ["auto", "nvfp4", "fp8_per_token_head"])
def test_the_hooks_of_vllms_fusion_passes(hook, name):
    impl = GqaImpl(HEADS, D, D**-0.5, KV_HEADS, kv_cache_dtype=name)
    assert impl.fused_v_norm_kvcache_supported() == (name == "auto")
    layer = SimpleNamespace(_k_scale=torch.tensor(1.0), _v_scale=torch.tensor(1.0))
    rope = MRotaryEmbedding(D, D, 64, 1e4, True, torch.bfloat16, [12, 10, 10], True)
    qkv, weights = randn(5, (HEADS + 2 * KV_HEADS) * D), (1 + 0.2 * randn(2, D)).unbind()
    positions = torch.randint(64, (3, 5) if "mrope" in hook else (5,))
    q, k, v = (x.float() for x in qkv.view(5, -1, D).split([HEADS, KV_HEADS, KV_HEADS], 1))
    if "norm" in hook:
        q, k = (
            torch.rms_norm(x, [D], w.float(), 1e-6) for x, w in zip((q, k), weights, strict=True)
        )
    table = rope.cos_sin_cache
    q, k = rope.forward_native(positions, q, k)

    q_out, k_out = randn(5, HEADS, D), randn(5, KV_HEADS, D)
    cache = randn(1, KV_HEADS, PAGE, 2 * D) if name == "auto" else scaled_cache_of(name, 1)
    slots = torch.arange(5)
    norms_and_rope = positions, *weights, 1e-6, table, True
    if hook == "rope":
        impl.do_rope_and_kv_cache_update(
            layer, *impl.split(qkv), positions, table, True, cache, slots, q_out, k_out
        )
    elif hook == "norm and rope":
        impl.do_qk_norm_rope_kvcache_update(layer, qkv, q_out, k_out, *norms_and_rope, cache, slots)
    else:
        impl.do_qk_norm_mrope_kvcache_update(
            layer, qkv, q_out, *norms_and_rope, (12, 10, 10), True, D, cache, slots
        )
    assert_near(q_out, q)
    if name == "auto":
        assert_near(cache[0, :, :5].transpose(0, 1), torch.cat((k, v), -1))
    else:
        stored = torch.cat(read_back(name, cache, layer), -1)[:5]
        assert_rounded(name, stored, torch.cat((k, v), -1))


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"), [(3, None, 3), (None, 0.6, 2), (2, 0.5, 1)], ids=str
)
def test_sampling_draws_what_the_filters_keep(top_k, top_p, kept):
    sampler = Sampler.__new__(Sampler)
    sampler.use_fp64_gumbel = sampler.return_sampling_mask = False
    sampling.take_over(sampler)
    logits = torch.tensor([0.4, 0.3, 0.2, 0.1]).log().repeat(64, 1)
    top_k = top_k and torch.full((64,), top_k, dtype=torch.int32)
    top_p = top_p and torch.full((64,), top_p)
    tokens, _ = sampler._sample_random(logits, None, None, None, top_k, top_p, True)
    assert tokens.dtype == torch.int64
    assert set(tokens.tolist()) == set(range(kept))
