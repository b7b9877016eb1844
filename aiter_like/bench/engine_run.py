"""Times one vLLM engine on dummy weights. `engine.py` starts each in a process of its own."""

import json
import os
import random
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import torch

_DECODER = {"hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6}
_QWEN3 = _DECODER | {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936}

MODELS: dict[str, dict[str, Any]] = {
    "dense": _QWEN3 | {  # Qwen3-4B
        "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "num_hidden_layers": 36,
        "hidden_size": 2560, "intermediate_size": 9728, "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "mla": _DECODER | {  # DeepSeek-V2-Lite, with its first layer's dense MLP in every layer
        "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3",
        "num_hidden_layers": 27, "hidden_size": 2048, "intermediate_size": 10944,
        "num_attention_heads": 16, "num_key_value_heads": 16, "vocab_size": 102400,
        "q_lora_rank": None, "first_k_dense_replace": 99,
    },
    "moe": _QWEN3 | {  # half of Qwen3-30B-A3B's layers
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe",
        "num_hidden_layers": 24, "hidden_size": 2048, "num_key_value_heads": 4, "num_experts": 128,
        "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True,
    },
}  # fmt: skip


class Request(NamedTuple):
    arrival: int  # in steps of the engine, so that both back ends see the same batches
    prompt: int
    output: int


def _arrivals() -> list[Request]:
    rng = random.Random(0)
    return [Request(3 * i, rng.randint(128, 3072), rng.randint(32, 96)) for i in range(40)]


CASES = {
    "one": [Request(0, 1024, 128)],
    "batch": [Request(0, 512, 96)] * 128,
    "long": [Request(0, 30000, 64)] * 2,
    "arrivals": _arrivals(),
}


def model_config(model: str, layers: int | None) -> dict[str, Any]:
    """With fewer layers the vocabulary shrinks too, so that the layers keep their share of time."""
    config = MODELS[model]
    if layers is None:
        return config
    vocabulary = config["vocab_size"] * layers // config["num_hidden_layers"] // 1024 * 1024
    return config | {"num_hidden_layers": layers, "vocab_size": vocabulary}


def _cache_bytes(config: dict[str, Any], cache: str) -> int:
    """Enough that no case preempts a request."""
    tokens = max(sum(r.prompt + r.output + 64 for r in case) for case in CASES.values())
    is_mla = "head_dim" not in config
    width = 576 if is_mla else 2 * config["num_key_value_heads"] * config["head_dim"]
    return tokens * width * config["num_hidden_layers"] * (1 if cache == "fp8" else 2)


def start(model: str, cache: str, backend: str | None, layers: int | None, **settings: Any) -> Any:
    """An `LLM` in this process, in vLLM's default compile and graph modes."""
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    import vllm

    config = model_config(model, layers)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        defaults = {
            "attention_backend": backend, "dtype": "bfloat16", "load_format": "dummy",
            "kv_cache_dtype": "fp8" if cache == "fp8" else "auto", "skip_tokenizer_init": True,
            "kv_cache_memory_bytes": _cache_bytes(config, cache), "enable_prefix_caching": False,
            "max_model_len": 32768, "max_num_seqs": 128, "max_num_batched_tokens": 8192,
        }  # fmt: skip
        llm = vllm.LLM(folder, **defaults | settings)
    llm.apply_model(_spread_routing)
    return llm


def _spread_routing(model: torch.nn.Module) -> None:
    """Dummy weights are so small that every token would go to the same experts."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith(("embed_tokens.weight", "lm_head.weight", "mlp.gate.weight")):
            weight.data.normal_(std=1 if "embed" in name else weight.shape[1] ** -0.5)


def backend_names(llm: Any) -> str:
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    return "+".join(
        sorted({x.attn_backend.get_name() for x in layers if hasattr(x, "attn_backend")})
    )


def serve(llm: Any, requests: list[Request]) -> float:
    """The seconds from the first arrival to the last token."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    rng, engine = random.Random(0), llm.llm_engine
    greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    waiting = deque(
        (
            r.arrival,
            {"prompt_token_ids": rng.choices(range(1024), k=r.prompt)},
            SamplingParams(max_tokens=r.output, output_kind=RequestOutputKind.FINAL_ONLY, **greedy),
        )
        for r in requests
    )
    step, made, begin = 0, 0, time.perf_counter()
    while waiting or engine.has_unfinished_requests():
        while waiting and (waiting[0][0] <= step or not engine.has_unfinished_requests()):
            engine.add_request(str(len(waiting)), *waiting.popleft()[1:])
        made += sum(len(result.outputs[0].token_ids) for result in engine.step())
        step += 1
    seconds = time.perf_counter() - begin
    if made != (wanted := sum(r.output for r in requests)):
        raise RuntimeError(f"the engine made {made} tokens, not {wanted}")
    return seconds


def tokens_per_second(llm: Any, case: str, repeats: int) -> float:
    """Of prompts and outputs together, in the best run after one that warms up."""
    requests = CASES[case]
    _, *seconds = (serve(llm, requests) for _ in range(1 + repeats))
    return sum(r.prompt + r.output for r in requests) / min(seconds)


def _main(job: dict[str, Any], result: Path) -> None:
    llm = start(job["model"], job["cache"], job["backend"], job["layers"])
    speeds = {case: tokens_per_second(llm, case, job["repeats"]) for case in job["cases"]}
    result.write_text(json.dumps({"backend": backend_names(llm), "speeds": speeds}))


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]), Path(sys.argv[2]))
