"""Choosing the plug-in, not choosing it, and being refused."""

import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers
from engine import GQA, MLA, SETTINGS
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import get_attn_backend
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode

import aiter_like_vllm
from aiter_like.integrations.vllm import sparse
from aiter_like.integrations.vllm.gqa import GqaBackend
from aiter_like.integrations.vllm.mla import MlaBackend
from aiter_like.integrations.vllm.settings import switch_on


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
        ({"kv_cache_dtype": "nvfp4_4over6"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype"),
        ({"head_size": 96, "kv_cache_dtype": "nvfp4"}, "multiple of 64"),
        ({"head_size": 72, "kv_cache_dtype": "fp8_per_token_head"}, "multiple of 16"),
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


def test_nvfp4_is_refused_for_values_of_another_width():
    spec = AttentionSpec(
        block_size=16, num_kv_heads=2, head_size=128, head_size_v=96, dtype=torch.uint8,
        kv_quant_mode=KVQuantMode.NVFP4,
    )  # fmt: skip
    with pytest.raises(ValueError, match="multiple of 64, got 96 for the values"):
        GqaBackend.customize_spec(spec)


def test_nvfp4_is_refused_with_a_kv_connector(config_of):
    config = config_of(transformers.Qwen3Config(**GQA))
    config.kv_transfer_config = KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_both")
    with set_current_vllm_config(config), pytest.raises(ValueError, match="KV connector"):
        get_attn_backend(64, torch.bfloat16, "nvfp4")


@pytest.mark.parametrize(
    ("cache", "major", "is_refused"),
    [("nvfp4_ds_mla", 9, True), ("nvfp4_ds_mla", 12, False), ("fp8_ds_mla", 9, False)],
)
def test_vllms_class_for_nvidia_writes_fp4_only_on_blackwell(
    config_of, monkeypatch, cache, major, is_refused
):
    config = config_of(transformers.DeepseekV32Config(**MLA), kv_cache_dtype=cache)
    monkeypatch.setattr(sparse, "current_platform", mock.Mock(is_cuda=lambda: True))
    with set_current_vllm_config(config):
        reasons = sparse.SparseMlaBackend.validate_configuration(
            576, torch.bfloat16, cache, 64, use_mla=True, has_sink=False, use_sparse=True,
            use_mm_prefix=False, use_per_head_quant_scales=False,
            device_capability=DeviceCapability(major, 0), attn_type="decoder",
        )  # fmt: skip
    assert ["needs Blackwell" in reason for reason in reasons] == [True] * is_refused


@pytest.mark.parametrize("backend", [MlaBackend, sparse.SparseMlaBackend])
def test_a_cache_with_no_rotary_key_is_refused(backend):
    assert not backend.supports_kv_cache_dtype("mxfp4_mla")


@pytest.mark.parametrize(("cache", "stays_on"), [("fp8", True), ("nvfp4_ds_mla", False)])
def test_vllms_fused_writer_is_kept_from_a_packed_mla_cache(config_of, cache, stays_on):
    config = config_of(transformers.DeepseekV32Config(**MLA), kv_cache_dtype=cache)
    passes = config.compilation_config.pass_config
    passes.fuse_rope_kvcache_cat_mla = True  # as on a GPU
    switch_on(config)
    assert passes.fuse_rope_kvcache_cat_mla == stays_on


def test_an_unsupported_vllm_refuses_only_our_names(monkeypatch):
    enum_type = type(AttentionBackendEnum)
    monkeypatch.setattr(enum_type, "__getitem__", enum_type.__getitem__)  # to have it restored
    monkeypatch.setattr(aiter_like_vllm, "version", lambda _: "0.37.1")
    aiter_like_vllm.register.__wrapped__()
    assert AttentionBackendEnum["FLASH_ATTN"] is AttentionBackendEnum.FLASH_ATTN
    with pytest.raises(ValueError, match=r"AITER_LIKE needs vLLM 0\.36\.x, got 0\.37\.1"):
        AttentionBackendEnum["AITER_LIKE"]
