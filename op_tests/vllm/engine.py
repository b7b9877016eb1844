"""A real vLLM engine on a tiny seeded model, and its distance from transformers in fp32."""

import contextlib
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
import transformers
import vllm
from vllm.model_executor.models import registry

registry._run_in_subprocess = lambda inspect_model: inspect_model()  # saves 15 s a model

TINY = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 256,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
}
GQA = TINY | {"num_key_value_heads": 2, "head_dim": 64}
MLA = TINY | {"num_key_value_heads": 4, "q_lora_rank": 128, "first_k_dense_replace": 9}

SETTINGS = {
    "attention_backend": "AITER_LIKE",
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 256,
    "block_size": 16,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 48,
    "kv_cache_memory_bytes": 4 << 20,
}


def seeded_model(config, kind=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = kind.from_config(config)
    for name, weight in model.named_parameters():
        if "norm" in name.lower():  # all ones would hide a norm that is given the wrong weight
            weight.data += 0.2 * torch.randn_like(weight)
    return model.bfloat16()


@contextlib.contextmanager
def engine(config, kind=transformers.AutoModelForCausalLM, **settings):
    """Yields vLLM's `LLM` and transformers' model, with the same weights."""
    with tempfile.TemporaryDirectory() as folder:
        seeded_model(config, kind).save_pretrained(folder)
        reference = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        with mock.patch("gc.collect"):  # vLLM's collections would take most of a test's time
            llm = vllm.LLM(folder, **SETTINGS | settings)
            try:
                too_late = AssertionError("a module was built or loaded after start-up")
                with mock.patch("aiter_like.jit.loader.import_file", side_effect=too_late):
                    yield llm, reference
            finally:
                llm.llm_engine.engine_core.shutdown()


def generate(llm, prompts, tokens=4):
    params = vllm.SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, logprobs=20
    )
    return llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)


def random_tokens(count):
    return torch.randint(3, TINY["vocab_size"], (count,)).tolist()


class Comparison(NamedTuple):
    error: float  # by default the largest, among the 20 best log-probabilities of each token
    cached_tokens: list[int]  # each request's prefix hit


def compare(llm, reference, tokens=4, quantile=1.0):
    """Two batches: one that mixes chunked prefill with decode, then one that hits its prefixes."""
    torch.manual_seed(1)
    shared = random_tokens(70)
    batches = (
        [random_tokens(5), shared + random_tokens(9), random_tokens(33)],
        [shared + random_tokens(20), shared[:40] + random_tokens(3)],
    )
    errors, cached = [], []
    for request in (r for prompts in batches for r in generate(llm, prompts, tokens)):
        prompt, (output,) = request.prompt_token_ids, request.outputs
        with torch.no_grad():
            ids = torch.tensor([[*prompt, *output.token_ids]], device=reference.device)
            expected = reference(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1).tolist()
        for row, best in zip(expected, output.logprobs, strict=True):
            errors += [abs(row[token] - found.logprob) for token, found in best.items()]
        cached.append(request.num_cached_tokens)
    return Comparison(torch.tensor(errors).quantile(quantile).item(), cached)
