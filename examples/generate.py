"""Generates text from a Llama-family checkpoint over a paged cache.

    python examples/generate.py --prompt "The capital of France is" --max-new-tokens 8

transformers supplies the tokenizer and the weights. Everything but the embedding, the matrix
products and the activation is an aiter_like op. On a GPU each decode step replays one graph.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TextStreamer

import aiter_like

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
PAGE_SIZE = 16


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rope_op(config: Any) -> Callable[[Tensor, Tensor, Tensor], None]:
    rope = config.rope_parameters
    kind, theta = rope["rope_type"], rope["rope_theta"]
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError("partial_rotary_factor is not supported")
    if kind in ("default", "linear"):
        scale = rope["factor"] if kind == "linear" else 1
        return partial(aiter_like.apply_rope_pos_ids_inplace, rope_scale=scale, rope_theta=theta)
    if kind != "llama3":
        raise ValueError(f"rope_type {kind!r} is not supported, only default, linear and llama3")
    return partial(
        aiter_like.apply_llama31_rope_pos_ids_inplace,
        rope_scale=rope["factor"],
        rope_theta=theta,
        low_freq_factor=rope["low_freq_factor"],
        high_freq_factor=rope["high_freq_factor"],
        old_context_len=rope["original_max_position_embeddings"],
    )


def check_supported(config: Any) -> None:
    """Needs only the configuration, so a refusal comes before the weights are fetched."""
    if config.model_type not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise ValueError(f"the architecture {config.model_type!r} is not supported, only {known}")
    if getattr(config, "quantization_config", None):
        raise ValueError("quantization_config is not supported")
    rope_op(config)
    # A call with no tokens runs the op's own checks, which name the head sizes that it takes.
    cache = torch.empty(1, PAGE_SIZE, 1, head_size(config), dtype=torch.bfloat16, device=DEVICE)
    table = torch.empty(0, 1, dtype=torch.int32, device=DEVICE)
    aiter_like.paged_attention(cache[0, :0], cache, cache, table, table[:, 0])


class PagedLlama:
    """One sequence of a transformers model, with its keys and values in pages."""

    def __init__(self, model: Any, cache_tokens: int) -> None:
        self.model, self.config, self.rope = model, model.config, rope_op(model.config)
        pages = -(-cache_tokens // PAGE_SIZE)
        page = (2, PAGE_SIZE, self.config.num_key_value_heads, head_size(self.config))
        shape = (self.config.num_hidden_layers, pages, *page)
        self.caches = torch.empty(shape, dtype=model.dtype, device=DEVICE)
        self.pages = torch.arange(pages, dtype=torch.int32, device=DEVICE)
        self.page_indptr = self.pages.new_tensor([0, pages])
        self.length = self.pages.new_zeros(1)  # on the device, so that a graph can advance it

    def extend(self, tokens: Tensor) -> Tensor:
        """Appends `tokens` [n] to the sequence, and returns their final hidden states."""
        count, eps, body = len(tokens), self.config.rms_norm_eps, self.model.model
        self.length += count
        indptr = torch.arange(0, 2 * count, count, dtype=torch.int32, device=DEVICE)
        places = aiter_like.get_batch_indices_positions(indptr, self.length, count)
        x = body.embed_tokens(tokens)
        residual = torch.zeros_like(x)
        for index, layer in enumerate(body.layers):
            aiter_like.fused_add_rmsnorm(x, residual, layer.input_layernorm.weight, eps)
            x = self.attend(layer.self_attn, self.caches[index], x, indptr, *places)
            aiter_like.fused_add_rmsnorm(x, residual, layer.post_attention_layernorm.weight, eps)
            x = layer.mlp(x)
        aiter_like.fused_add_rmsnorm(x, residual, body.norm.weight, eps)
        return x

    def attend(
        self, layer: Any, cache: Tensor, x: Tensor, indptr: Tensor, requests: Tensor,
        positions: Tensor,
    ) -> Tensor:  # fmt: skip
        projections = (layer.q_proj, layer.k_proj, layer.v_proj)
        q, k, v = (project(x).view(len(x), -1, layer.head_dim) for project in projections)
        if hasattr(layer, "q_norm"):
            aiter_like.rmsnorm(q, layer.q_norm.weight, self.config.rms_norm_eps, out=q)
            aiter_like.rmsnorm(k, layer.k_norm.weight, self.config.rms_norm_eps, out=k)
        self.rope(q, k, positions)
        aiter_like.append_paged_kv_cache(
            k, v, requests, positions, cache, self.pages, self.page_indptr, kv_last_page_len=None
        )
        window = getattr(layer, "sliding_window", getattr(self.config, "sliding_window", None))
        out = aiter_like.paged_attention(
            q, cache[:, 0], cache[:, 1], self.pages[None], self.length, qo_indptr=indptr,
            window_left=window - 1 if window else -1,
        )  # fmt: skip
        return layer.o_proj(out.flatten(1))


def choose(logits: Tensor, temperature: float = 0, top_k: int = 0, top_p: float = 1) -> Tensor:
    if temperature == 0:
        return aiter_like.top_k(logits, 1, tie_break=1)[1][0]
    probs = aiter_like.softmax(logits, temperature)
    return aiter_like.top_k_top_p_sampling_from_probs(probs, top_k or probs.shape[1], top_p)


def captured(step: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    # torch resets the graph's random state on the capture's stream. A replay must come after that.
    torch.cuda.synchronize()
    return graph.replay


@torch.no_grad()
def generate(
    llama: PagedLlama, prompt: list[int], count: int, pick: Callable[[Tensor], Tensor] = choose
) -> Iterator[int]:
    token = torch.zeros(1, dtype=torch.int64, device=DEVICE)

    def step(tokens: Tensor = token) -> None:
        token.copy_(pick(llama.model.lm_head(llama.extend(tokens)[-1:]).float()))

    step(token.new_tensor(prompt))
    yield int(token)
    decode = captured(step) if DEVICE == "cuda" else step
    for _ in range(count - 1):
        decode()
        yield int(token)


def main(
    model: Annotated[str, typer.Option(help="A name on the Hugging Face Hub, or a folder.")] = (
        "HuggingFaceTB/SmolLM2-135M-Instruct"
    ),
    prompt: Annotated[str, typer.Option(help="Taken as typed.")] = "The capital of France is",
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 32,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0,
    top_k: Annotated[int, typer.Option(min=0, help="0 keeps every token.")] = 0,
    top_p: Annotated[float, typer.Option(min=0, max=1)] = 1,
    seed: int = 0,
    cache_tokens: Annotated[int, typer.Option(min=1, help="The cache's capacity.")] = 4096,
) -> None:
    """Continues a prompt, until the model ends its text or --max-new-tokens are written."""
    if temperature == 0 and (top_k or top_p < 1):
        raise ValueError("--top-k and --top-p need a --temperature above 0")
    config = AutoConfig.from_pretrained(model)
    check_supported(config)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = tokenizer.encode(prompt)
    capacity = min(cache_tokens, config.max_position_embeddings)
    if not tokens:
        raise ValueError("the prompt is empty")
    if len(tokens) + max_new_tokens > capacity:
        raise ValueError(
            f"the prompt's {len(tokens)} tokens and {max_new_tokens} new ones exceed the cache, "
            f"which holds {capacity} (--cache-tokens, up to {config.max_position_embeddings})"
        )

    weights = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).to(DEVICE)
    ends = weights.generation_config.eos_token_id
    pick = partial(choose, temperature=temperature, top_k=top_k, top_p=top_p)
    torch.manual_seed(seed)
    printer = TextStreamer(tokenizer, skip_special_tokens=True)
    printer.put(torch.tensor(tokens))
    for token in generate(PagedLlama(weights, capacity), tokens, max_new_tokens, pick):
        if token in (ends if isinstance(ends, list) else [ends]):
            break
        printer.put(torch.tensor([token]))
    printer.end()


if __name__ == "__main__":
    try:
        typer.run(main)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
