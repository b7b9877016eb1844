"""The examples and the transformers back end, beside transformers' own results."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import tiny_models
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import aiter_like
import aiter_like.compat.transformers
from aiter_like.testing import relative_error
from aiter_like.testing.cache.cases import format_of, fused_arguments
from aiter_like.testing.norm.reference import rmsnorm
from examples import deepseek_mla, generate

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = (
    "The lighthouse keeper climbed the stairs every evening at six. He trimmed the wick, wiped the "
    "salt from the glass, and wrote the weather in a small green book. The capital of France is"
)
TINY = {
    "vocab_size": 200,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"rope_type": "llama3", "rope_theta": 1e4, "original_max_position_embeddings": 32}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def tiny(device, kind="llama", **options):
    config = AutoConfig.for_model(kind, **TINY | options)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.add_(torch.randn_like(weight) * (2 if "sinks" in name else 0.1))
    return cast_weights(model.to(device).eval(), torch.bfloat16)


def cast_weights(model, dtype):
    """A copy. Unlike `to`, this leaves RoPE's frequencies in fp32, as loading a checkpoint does."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def on_our_attention(model):
    model = copy.deepcopy(model)
    model.set_attn_implementation("aiter_like")
    assert model.config._attn_implementation == "aiter_like"
    return model


def assert_as_close_as_bf16(logits, in_bf16, in_fp32):
    assert relative_error(logits, in_fp32) <= 1.5 * relative_error(in_bf16, in_fp32)


def assert_teacher_forcing_agrees(model, exact, tokens, decoded):
    """The last `decoded` tokens go one at a time."""
    llama = generate.PagedLlama(model, len(tokens))
    llama.caches.fill_(torch.nan)
    hidden = [llama.extend(part) for part in (tokens[:-decoded], *tokens[-decoded:].split(1))]
    logits = model.lm_head(torch.cat(hidden))
    in_bf16, in_fp32 = model(tokens[None]).logits[0], exact(tokens[None]).logits[0]
    assert_as_close_as_bf16(logits, in_bf16, in_fp32)
    assert_as_close_as_bf16(logits[-decoded:], in_bf16[-decoded:], in_fp32[-decoded:])


def assert_greedy(exact, tokens, start, margin):
    """From `start` on, each token is the reference's best wherever that leads by `margin`."""
    best = exact(tokens[None]).logits[0, start - 1 : -1].topk(2)
    is_clear = best.values[:, 0] - best.values[:, 1] > margin
    assert is_clear.sum() >= len(is_clear) // 4
    assert tokens[start:][is_clear].tolist() == best.indices[is_clear, 0].tolist()


# ---- A real checkpoint.


@pytest.fixture(scope="module")
def smollm2(device):
    """The model in bf16 and in fp32, and a text's tokens."""
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16).to(device)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(SMOLLM2).encode(STORY), device=device)
    return model, cast_weights(model, torch.float32), tokens


@pytest.mark.host
class TestSmolLM2:
    def test_logits_are_as_close_to_fp32_as_transformers_own_bf16(self, smollm2):
        # Over six tokens, the errors of transformers' own two attentions differ by a factor of two.
        assert_teacher_forcing_agrees(*smollm2, decoded=24)

    def test_greedy_tokens_are_the_references(self, smollm2):
        model, exact, tokens = smollm2
        prompt = tokens[-5:].tolist()
        new = list(generate.generate(generate.PagedLlama(model, 32), prompt, 8))
        assert_greedy(exact, tokens.new_tensor(prompt + new), len(prompt), margin=0.5)

    def test_the_back_end_generates_a_padded_batch(self, smollm2):
        model, exact, tokens = smollm2
        ids = torch.stack([tokens[:9], tokens[-9:]])
        mask = torch.ones_like(ids)
        mask[1, :4] = 0
        out = on_our_attention(model).generate(ids, attention_mask=mask, max_new_tokens=6)
        assert_greedy(exact, out[0], 9, margin=0.5)
        assert_greedy(exact, out[1, 4:], 5, margin=0.5)

    def test_real_activations_survive_the_fp8_cache(self, device, smollm2):
        """The residual stream has outliers thousands of times its usual size."""
        model, _, tokens = smollm2
        states = torch.cat(model(tokens[None], output_hidden_states=True).hidden_states, 1)[0]
        assert states.abs().max() > 1000 * states.abs().median()
        width, weight = states.shape[1], model.model.layers[15].input_layernorm.weight
        a = fused_arguments(
            device, tokens=len(states), heads=1, latent_dim=width, cache_dtype=torch.float8_e4m3fn
        )
        a |= {"kv_c": states[:, None], "k_weight": weight.clone()}

        aiter_like.fused_qk_norm_rope_group_quant_concat_and_cache_mla(**a)

        rows = aiter_like.dequantize_mla_cache(a["kv_cache"], a["slot_mapping"], **format_of(a))
        read = rows[:, 0].float()
        expected = rmsnorm(states, weight, a["eps"])
        # Half a step of e4m3 after half a step of bf16; below the normal range, half a subnormal
        # step under a scale of less than twice the group's largest value over 448.
        largest = expected.abs().unflatten(1, (-1, 64)).amax(2).repeat_interleave(64, 1)
        bound = torch.maximum(expected.abs() * 2**-4, largest / 224 * 2**-10)
        assert ((read - expected).abs() <= bound + expected.abs() * 2**-7).all()
        assert relative_error(read, expected) < 0.03


# ---- examples/generate.py on small seeded models.


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"rope_parameters": LLAMA3, "attention_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e3, "factor": 2.0}}),
        ("mistral", {"sliding_window": 7}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 128}),
    ],
)
def test_each_architecture_matches_transformers(device, kind, options):
    model = tiny(device, kind, **options)
    generate.check_supported(model.config)
    tokens = torch.randint(200, (37,), device=device)
    assert_teacher_forcing_agrees(model, cast_weights(model, torch.float32), tokens, decoded=6)


def test_decoding_across_pages_is_greedy(device):
    model, prompt = tiny(device), list(range(13))
    new = list(generate.generate(generate.PagedLlama(model, 37), prompt, 24))
    tokens = torch.tensor(prompt + new, device=device)
    assert_greedy(cast_weights(model, torch.float32), tokens, len(prompt), margin=0.15)


def test_sampling_follows_the_seed(device):
    model, pick = tiny(device), partial(generate.choose, temperature=2.0, top_k=50, top_p=0.9)

    def sampled(seed):
        torch.manual_seed(seed)
        return list(generate.generate(generate.PagedLlama(model, 16), [3, 4], 8, pick))

    assert sampled(1) == sampled(1) != sampled(2)


def save_without_weights(folder, kind="llama", **options):
    AutoConfig.for_model(kind, **TINY | options).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(200)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"kind": "gemma2"}, {}, "architecture 'gemma2' is not supported"),
        ({"head_dim": 20}, {}, "paged_attention: .*20"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "rope_type 'dynamic'"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "quantization_config"),
        ({}, {"prompt": "w1 " * 40, "cache_tokens": 64}, "40 tokens and 32 new ones exceed .* 64"),
        ({}, {"prompt": "w1 " * 600}, "exceed the cache, which holds 512"),
        ({}, {"prompt": ""}, "the prompt is empty"),
        ({}, {"top_p": 0.5}, "need a --temperature"),
    ],
)
def test_generate_refuses_before_it_needs_the_weights(tmp_path, config, flags, message):
    with pytest.raises(ValueError, match=message):
        generate.main(save_without_weights(tmp_path, **config), **flags)


@pytest.mark.host
def test_generate_prints_the_prompt_and_its_continuation(device, tmp_path):
    model = tiny(device)
    model.save_pretrained(save_without_weights(tmp_path))
    flags = ["--model", tmp_path, "--prompt", "w5 w6", "--max-new-tokens", "3"]
    printed = subprocess.check_output([sys.executable, generate.__file__, *flags], text=True)
    new = generate.generate(generate.PagedLlama(model, 16), [5, 6], 3)
    assert printed.split() == [f"w{token}" for token in (5, 6, *new)]


# ---- The transformers back end on small seeded models.

MLA = {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 64, "first_k_dense_replace": 2}


@pytest.mark.parametrize("padding", [slice(0), slice(5), slice(16, None)])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        (
            "gemma2",
            {"sliding_window": 6, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
        ),
        ("gpt_oss", {"sliding_window": 6, "num_local_experts": 1, "num_experts_per_tok": 1}),
        ("deepseek_v3", MLA),
        ("phi3", {"head_dim": 96, "sliding_window": 6}),
        ("bert", {"is_decoder": True, "hidden_size": 256}),
    ],
)
def test_the_back_end_matches_eager_attention(device, kind, options, padding):
    model, ids = tiny(device, kind, **options), torch.randint(200, (2, 21), device=device)
    mask = torch.ones_like(ids)
    mask[1, padding] = 0
    models = on_our_attention(model), model, cast_weights(model, torch.float32)
    assert_as_close_as_bf16(*(m(ids, attention_mask=mask).logits[mask.bool()] for m in models))


def cut_down(family, device):
    """On our attention, and on eager attention in bf16 and in fp32."""
    ours, eager = (tiny_models.build(family, name).to(device) for name in ("aiter_like", "eager"))
    eager = cast_weights(eager, torch.bfloat16)
    return cast_weights(ours, torch.bfloat16), eager, cast_weights(eager, torch.float32)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "family", ["gemma4_text", "modernbert", "siglip_vision_model", "t5", "minimax_m3_vl_text"]
)
def test_other_families_match_eager_attention(device, family):
    """Heads of 512, a window both ways, heads of 72, a position bias, and blocks of keys."""
    found = (
        torch.cat([x.flatten().float() for x in tiny_models.results(model)])
        for model in cut_down(family, device)
    )
    assert_as_close_as_bf16(*found)


@pytest.mark.parametrize("heads", [1, 4])
def test_the_back_end_takes_an_additive_mask(device, heads):
    model, ids = tiny(device), torch.randint(200, (2, 21), device=device)
    mask = torch.randn(2, heads, 21, 21, device=device).bfloat16()
    mask[..., 3:9] = torch.finfo(mask.dtype).min
    models = on_our_attention(model), model, cast_weights(model, torch.float32)
    assert_as_close_as_bf16(*(m(ids, attention_mask=mask.to(m.dtype)).logits for m in models))


@pytest.mark.parametrize("padded", [0, 4])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_the_back_end_generates_with_either_cache(device, cache, padded):
    model, ids = (
        tiny(device, "mistral", sliding_window=14),
        torch.randint(1, 200, (2, 9), device=device),
    )
    mask = torch.ones_like(ids)
    mask[1, :padded] = 0
    out = on_our_attention(model).generate(
        ids,
        attention_mask=mask,
        max_new_tokens=12,
        cache_implementation=cache,
        disable_compile=True,
    )
    exact = cast_weights(model, torch.float32)
    assert_greedy(exact, out[0], 9, margin=0.15)
    assert_greedy(exact, out[1, padded:], 9 - padded, margin=0.15)


def test_the_back_end_refuses_what_it_cannot_do(device):
    model = on_our_attention(tiny(device, attention_dropout=0.1))
    ids = torch.ones(1, 3, dtype=torch.int64, device=device)
    with pytest.raises(NotImplementedError, match="output_attentions is not supported"):
        model(ids, output_attentions=True)
    with pytest.raises(TypeError, match="attention_mask must be additive or a bool mask"):
        model(ids, attention_mask=ids.new_ones(1, 1, 3, 3))
    with pytest.raises(ValueError, match=r"must have shape .*keys=3\], .* got \[1, 1, 3, 4\]"):
        model(ids, attention_mask=torch.ones(1, 1, 3, 4, dtype=torch.bool, device=device))
    with pytest.raises(NotImplementedError, match="LlamaAttention: key_blocks is not supported"):
        model(ids, key_blocks=ids)
    with pytest.raises(NotImplementedError, match="cu_seq_lens_q is not supported"):
        model(ids, cu_seq_lens_q=ids.new_tensor([0, 1, 3]))
    with pytest.raises(TypeError, match=r"paged_attention: q must have dtype .*float32"):
        cast_weights(model, torch.float32)(ids)
    with torch.enable_grad(), pytest.raises(RuntimeError, match="no backward pass"):
        model(ids).logits.sum().backward()
    with pytest.raises(NotImplementedError, match="dropout is not supported"):
        model.train()(ids)


def test_a_checkpoint_with_its_own_attention_is_refused(tmp_path):
    config = AutoConfig.for_model("bloom", vocab_size=200, n_layer=1)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match="BloomForCausalLM computes attention itself"):
        AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="aiter_like")


def test_such_a_model_is_refused_if_its_config_changes_later():
    config = AutoConfig.for_model("bloom", vocab_size=200, n_layer=1)
    model = AutoModelForCausalLM.from_config(config)
    model.config._attn_implementation = "aiter_like"
    with pytest.raises(NotImplementedError, match="BloomConfig's model computes attention itself"):
        model(torch.tensor([[1, 2, 3]]))


def test_one_set_of_queries_serves_a_batch_of_keys(device):
    q = torch.randn(1, 4, 3, 64, device=device).bfloat16()
    k, v = torch.randn(2, 2, 4, 9, 64, device=device).bfloat16()
    attention = transformers.AttentionInterface()["aiter_like"]
    out, _ = attention(torch.nn.Identity(), q, k, v, None, is_causal=False)
    expected = (q.float() @ k.float().mT / 8).softmax(-1) @ v.float()
    assert relative_error(out, expected.transpose(1, 2)) < 2**-7


# ---- examples/deepseek_mla.py


def test_deepseeks_attention_matches_transformers(on_gpu):
    widths, lengths = ({}, [700, 64, 9]) if on_gpu else (deepseek_mla.SMALL, [70, 64, 9])
    exact, runs = deepseek_mla.compare(widths, lengths, repeats=1)
    theirs, bf16, fp8 = runs.values()
    assert relative_error(theirs.decode, exact.decode) < 0.02
    assert_as_close_as_bf16(bf16.prefill, theirs.prefill, exact.prefill)
    assert_as_close_as_bf16(bf16.decode, theirs.decode, exact.decode)
    assert torch.equal(fp8.prefill, bf16.prefill)
    assert 0 < relative_error(fp8.decode, bf16.decode) < 0.08
