"""Whole models in a real engine, against transformers."""

import pytest
import transformers
from engine import GQA, MLA, compare, engine

from aiter_like.integrations.vllm.mla import MlaMetadataBuilder

BF16_ERROR, FP8_ERROR = 0.06, 0.3


@pytest.fixture
def _expanded_prefill(monkeypatch):
    """Tiny prompts take the path of long ones, with their context in several chunks."""
    monkeypatch.setattr(MlaMetadataBuilder, "reorder_batch_threshold", 4)
    monkeypatch.setattr(
        MlaMetadataBuilder, "determine_chunked_prefill_workspace_size", staticmethod(lambda _: 32)
    )


def test_gqa(calls):
    with engine(transformers.Qwen3Config(**GQA)) as models:
        calls.clear()
        error, cached = compare(*models)
    assert error < BF16_ERROR
    assert cached[-2:] == [64, 32]
    assert calls["paged_attention"] == 2 * calls["plan_gqa_attention"] > 0  # two layers, one plan


def test_fp8_cache_through_transformers_own_layers():
    with engine(transformers.LlamaConfig(**GQA), kv_cache_dtype="fp8") as models:
        error, _ = compare(*models)
    assert error < FP8_ERROR


def test_windows_and_soft_caps():
    config = transformers.Gemma2Config(
        **GQA, sliding_window=24, attn_logit_softcapping=2.0, query_pre_attn_scalar=32
    )
    with engine(config) as models:
        error, cached = compare(*models)
    assert error < BF16_ERROR
    assert cached[-2] == 64


@pytest.mark.usefixtures("_expanded_prefill")
@pytest.mark.parametrize(("cache", "allowed"), [("auto", BF16_ERROR), ("fp8", FP8_ERROR)])
def test_mla(calls, cache, allowed):
    with engine(transformers.DeepseekV3Config(**MLA), kv_cache_dtype=cache) as models:
        error, cached = compare(*models)
    assert error < allowed
    assert cached[-2:] == [64, 32]
    assert {"mla_attention", "ragged_attention", "gather_mla_cache", "merge_attention"} < set(calls)


def test_none_of_our_ops_runs_without_the_flag(calls):
    with engine(transformers.Qwen3Config(**GQA), attention_backend=None) as models:
        error, _ = compare(*models)
    assert error < BF16_ERROR
    assert not calls
