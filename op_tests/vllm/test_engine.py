"""Whole models in a real engine, against transformers."""

import pytest
import torch
import transformers
from engine import GQA, MLA, TINY, compare, engine, random_tokens
from vllm.model_executor.models import deepseek_v2

from aiter_like.integrations.vllm.mla import MlaMetadataBuilder

BF16_ERROR, FP8_ERROR = 0.06, 0.3
# A median error is near the cache format's relative error, 2.6% or 9.5%. These allow twice that.
E4M3_MEDIAN, NVFP4_MEDIAN = 0.052, 0.19
# vLLM's default mode cuts the model into pieces. On a CPU, Inductor would take minutes over them.
COMPILED = {"enforce_eager": False, "compilation_config": {"mode": 3, "backend": "eager"}}


@pytest.fixture
def _expanded_prefill(monkeypatch):
    """Tiny prompts take the path of long ones, with their context in several chunks."""
    monkeypatch.setattr(MlaMetadataBuilder, "reorder_batch_threshold", 4)
    monkeypatch.setattr(
        MlaMetadataBuilder, "determine_chunked_prefill_workspace_size", staticmethod(lambda _: 32)
    )


def ops_of(calls):
    return set(+calls)


def test_gqa(calls):
    with engine(transformers.Qwen3Config(**GQA)) as models:
        calls.clear()
        error, cached = compare(*models)
    assert error < BF16_ERROR
    assert cached[-2:] == [64, 32]
    assert ops_of(calls) == {
        "fused_qk_norm_rope_and_cache", "plan_gqa_attention", "paged_attention", "rmsnorm",
        "fused_add_rmsnorm",
    }  # fmt: skip
    assert calls["paged_attention"] == 2 * calls["plan_gqa_attention"]  # two layers, one plan


def test_fp8_cache_through_transformers_own_layers(calls):
    with engine(transformers.LlamaConfig(**GQA), kv_cache_dtype="fp8") as models:
        error, _ = compare(*models)
    assert error < FP8_ERROR
    assert {"reshape_and_cache_flash", "paged_attention"} <= ops_of(calls)


def test_fp8_queries_in_a_compiled_model(calls):
    with engine(transformers.Qwen3Config(**GQA), kv_cache_dtype="fp8", **COMPILED) as models:
        error, _ = compare(*models)
    assert error < FP8_ERROR
    assert ops_of(calls) == {
        "fused_qk_norm_rope_and_cache",
        "plan_gqa_attention",
        "paged_attention",
    }


def test_nvfp4_cache_in_a_compiled_model(calls):
    """With the keys' and values' scales swapped, the median is 0.36."""
    with engine(transformers.Qwen3Config(**GQA), kv_cache_dtype="nvfp4", **COMPILED) as models:
        calls.clear()
        error, cached = compare(*models, quantile=0.5)
    assert error < NVFP4_MEDIAN
    assert cached[-2:] == [64, 32]
    assert calls["fused_qk_norm_rope_and_cache"] == calls["quantize_and_cache_kv"] > 0


def test_a_scale_for_each_token_through_transformers_own_layers(calls):
    """With the keys' and values' scales swapped, the median is 0.15."""
    with engine(transformers.LlamaConfig(**GQA), kv_cache_dtype="fp8_per_token_head") as models:
        calls.clear()
        error, cached = compare(*models, quantile=0.5)
    assert error < E4M3_MEDIAN
    assert cached[-2:] == [64, 32]
    assert calls["paged_attention"] == calls["quantize_and_cache_kv"] > 0


def test_nvfp4_beside_windows_in_fp8(calls):
    """One layer of the two has NVFP4. With its scales swapped, the median is 0.12."""
    config = transformers.Gemma2Config(**GQA, sliding_window=24, query_pre_attn_scalar=32)
    with engine(config, kv_cache_dtype="nvfp4_swa_fp8") as models:
        calls.clear()
        error, cached = compare(*models, quantile=0.5)
    assert error < NVFP4_MEDIAN / 2
    assert cached[-2] == 64
    assert calls["paged_attention"] == 2 * calls["quantize_and_cache_kv"] > 0


def test_windows_and_soft_caps():
    config = transformers.Gemma2Config(
        **GQA, sliding_window=24, attn_logit_softcapping=2.0, query_pre_attn_scalar=32
    )
    with engine(config) as models:
        error, cached = compare(*models)
    assert error < BF16_ERROR
    assert cached[-2] == 64


def test_encoder(calls, tmp_path):
    config = transformers.BertConfig(**TINY | {"num_attention_heads": 2})
    transformers.BertTokenizer({str(i): i for i in range(250)}).save_pretrained(tmp_path)
    settings = {"runner": "pooling", "tokenizer": str(tmp_path), "skip_tokenizer_init": False}
    settings["max_num_batched_tokens"] = 256
    with engine(config, transformers.AutoModel, **settings) as (llm, reference):
        prompts = [random_tokens(count) for count in (3, 40, 17)]
        found = llm.embed([{"prompt_token_ids": p} for p in prompts], use_tqdm=False)
    for prompt, result in zip(prompts, found, strict=True):
        first = reference(torch.tensor([prompt])).last_hidden_state[0, 0]
        assert (torch.tensor(result.outputs.embedding) - first / first.norm()).norm() < 0.02
    assert "ragged_attention" in ops_of(calls)


@pytest.mark.usefixtures("_expanded_prefill")
def test_mla(calls):
    with engine(transformers.DeepseekV3Config(**MLA)) as models:
        calls.clear()
        error, cached = compare(*models)
    assert error < BF16_ERROR
    assert cached[-2:] == [64, 32]
    assert ops_of(calls) == {
        "fused_mla_norm_rope_and_cache", "plan_attention", "mla_attention", "gather_mla_cache",
        "concat_mla_k", "plan_gqa_attention", "ragged_attention", "merge_attention", "rmsnorm",
        "fused_add_rmsnorm",
    }  # fmt: skip
    assert calls["mla_attention"] == 2 * calls["plan_attention"]


@pytest.mark.usefixtures("_expanded_prefill")
def test_mla_with_an_fp8_cache_in_a_compiled_model():
    config = transformers.DeepseekV3Config(**MLA | {"q_lora_rank": None})
    with engine(config, kv_cache_dtype="fp8", **COMPILED) as models:
        error, _ = compare(*models)
    assert error < FP8_ERROR


def _quantize_queries(q, group_size, **_):
    """vLLM's own needs a GPU."""
    scales = q.abs().amax(-1, keepdim=True).float() / 448
    return (q / scales).to(torch.float8_e4m3fn), scales


@pytest.mark.parametrize(
    ("cache", "score_mib", "allowed"),
    [("auto", 0, 0.02), ("fp8_ds_mla", 512, 0.04), ("nvfp4_ds_mla", 512, NVFP4_MEDIAN)],
)
def test_sparse_mla(calls, monkeypatch, cache, score_mib, allowed):
    """Scores in fp8 now and then swap a key for the next best, so this compares median errors.

    Against a reference that keeps 30 keys and not 32, the median is 0.09. With NVFP4's scales read
    in the wrong order, it is 0.34.
    """
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", str(score_mib))  # 0: a token at a time
    monkeypatch.setattr(deepseek_v2, "per_token_group_quant_fp8", _quantize_queries)
    config = transformers.DeepseekV32Config(
        **MLA | {"num_hidden_layers": 1}, index_topk=32, index_n_heads=16
    )
    with engine(config, kv_cache_dtype=cache) as (llm, reference):
        error, cached = compare(llm, reference, quantile=0.5)
    assert error < allowed
    assert cached[-2:] == [64, 32]
    assert {"indexer_scores", "top_k", "sparse_mla_attention"} <= ops_of(calls)


def test_none_of_our_ops_runs_without_the_flag(calls):
    """It follows engines that chose us, in the same process."""
    with engine(transformers.Qwen3Config(**GQA), attention_backend=None) as models:
        error, _ = compare(*models)
    assert error < BF16_ERROR
    assert not calls
