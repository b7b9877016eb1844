"""Choosing the plug-in, not choosing it, and being refused."""

import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from engine import GQA, MLA, SETTINGS
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import get_attn_backend

import aiter_like_vllm


@pytest.fixture
def config_of(tmp_path):
    def make(model, **settings):
        model.architectures = [type(model).__name__.replace("Config", "ForCausalLM")]
        model.save_pretrained(tmp_path)
        return EngineArgs(str(tmp_path), **SETTINGS | settings).create_engine_config()

    return make


def test_a_spawned_engine_learns_our_names_and_imports_nothing_else(config_of):
    attention = config_of(transformers.DeepseekV3Config(**MLA)).attention_config
    script = """
import pickle, sys
attention = pickle.load(sys.stdin.buffer)
print(attention.backend.name, attention.mla_prefill_backend.name, "aiter_like" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(attention))
    assert output.split()[-3:] == [b"AITER_LIKE", b"AITER_LIKE", b"False"]


def test_other_back_ends_keep_their_settings(config_of):
    config = config_of(transformers.DeepseekV3Config(**MLA), attention_backend="TRITON_MLA")
    assert config.attention_config.backend_per_kind == {}
    assert config.attention_config.mla_prefill_backend is None
    assert config.kernel_config.ir_op_priority.rms_norm == ["native"]


def test_a_users_own_choices_stand(config_of):
    config = config_of(
        transformers.DeepseekV3Config(**MLA),
        attention_config={"mla_prefill_backend": "FLASH_ATTN"},
        ir_op_priority={"rms_norm": ["vllm_c"]},
    )
    assert config.attention_config.mla_prefill_backend.name == "FLASH_ATTN"
    assert config.kernel_config.ir_op_priority.rms_norm == ["vllm_c", "native"]
    assert config.kernel_config.ir_op_priority.fused_add_rms_norm == ["aiter_like", "native"]


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ({"head_size": 100}, "head_size"),
        ({"dtype": torch.float32}, "dtype"),
        ({"kv_cache_dtype": "nvfp4"}, "kv_cache_dtype"),
        ({"head_size": 72, "kv_cache_dtype": "fp8"}, "multiple of 16"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"head_size": 576, "use_mla": True, "use_sparse": True}, "sparse"),
    ],
)
def test_an_unsupported_layer_is_refused_at_start_up(config_of, layer, reason):
    plain = {"head_size": 64, "dtype": torch.bfloat16, "kv_cache_dtype": "auto"}
    config = config_of(transformers.Qwen3Config(**GQA))
    with set_current_vllm_config(config), pytest.raises(ValueError, match=reason):
        get_attn_backend(**plain | layer)


def test_an_unsupported_vllm_refuses_only_our_names(monkeypatch):
    enum_type = type(AttentionBackendEnum)
    monkeypatch.setattr(enum_type, "__getitem__", enum_type.__getitem__)  # to have it restored
    monkeypatch.setattr(aiter_like_vllm, "version", lambda _: "0.37.1")
    aiter_like_vllm.register.__wrapped__()
    assert AttentionBackendEnum["FLASH_ATTN"] is AttentionBackendEnum.FLASH_ATTN
    with pytest.raises(ValueError, match=r"AITER_LIKE needs vLLM 0\.36\.x, got 0\.37\.1"):
        AttentionBackendEnum["AITER_LIKE"]
