"""DeepSeek-V3's attention layer on aiter_like's ops, beside transformers' own on the same weights.

    python examples/deepseek_mla.py

Prefill expands the latent into heads of 192 and 128. Decode absorbs that expansion into the queries
and the output instead, and attends to the latent cache itself, in bf16 or in fp8. A GPU runs V3's
real widths; the CPU runs fewer heads and tokens.
"""

import copy
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DeepseekV3Config, DynamicCache
from transformers.models.deepseek_v3.modeling_deepseek_v3 import (
    DeepseekV3Attention,
    DeepseekV3RotaryEmbedding,
)

import aiter_like

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
LATENT, ROPE, NOPE, VALUE, PAGE_SIZE = 512, 64, 128, 128, 64
SMALL = {"hidden_size": 256, "q_lora_rank": 128, "num_attention_heads": 4, "num_key_value_heads": 4}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


class Run(NamedTuple):
    prefill: Tensor  # [tokens, hidden]
    decode: Tensor  # [batch, hidden]
    step_ms: float = 0.0


class PagedMLA:
    """The layer's weights, and a paged cache for `batch` requests of up to `capacity` tokens."""

    def __init__(self, layer: Any, angles: Tensor, batch: int, cache_dtype: torch.dtype) -> None:
        self.layer, self.angles = layer, angles  # [capacity, ROPE]: cosines, then sines
        up = layer.kv_b_proj.weight.view(layer.num_heads, NOPE + VALUE, LATENT)
        self.key_up, self.value_up = up.split([NOPE, VALUE], 1)
        pages = batch * -(-len(angles) // PAGE_SIZE)
        self.page_table = torch.randperm(pages, device=DEVICE).view(batch, -1)
        shape = (pages, PAGE_SIZE, 1, LATENT + ROPE)
        self.cache = torch.empty(shape, dtype=cache_dtype, device=DEVICE)
        # An fp8 entry keeps its scales after the latent, so the rotary key needs its own cache.
        spare = self.cache[..., LATENT:]
        self.rope_cache = torch.empty_like(spare, dtype=BF16) if cache_dtype == FP8 else spare
        self.latent_cache, _, self.scales = aiter_like.split_mla_cache(
            self.cache, rope_dim=64, group_size=64, is_nope_first=True
        )
        self.one = torch.ones(1, device=DEVICE)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The queries [tokens, heads, 192], the latent and the rotary key [tokens, 1, width]."""
        layer, norm = self.layer, self.layer.q_a_layernorm
        q = layer.q_b_proj(
            aiter_like.rmsnorm(layer.q_a_proj(x), norm.weight, norm.variance_epsilon)
        )
        latent, k_pe = layer.kv_a_proj_with_mqa(x)[:, None].split([LATENT, ROPE], -1)
        return q.view(len(x), -1, NOPE + ROPE), latent, k_pe

    def write(
        self, q_latent: Tensor, q_pe: Tensor, latent: Tensor, k_pe: Tensor, requests: Tensor,
        positions: Tensor,
    ) -> Tensor:  # fmt: skip
        """Normalises, rotates and caches the keys, and returns whole rotated queries."""
        slots = (
            self.page_table[requests, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        )
        q, norm = q_pe.new_empty((*q_pe.shape[:2], LATENT + ROPE)), self.layer.kv_a_layernorm
        aiter_like.fused_qk_norm_rope_group_quant_concat_and_cache_mla(
            q_latent, q_pe, latent, k_pe, norm.weight, None, self.cache, q, slots, self.one,
            positions, *self.angles.chunk(2, 1), norm.variance_epsilon, group_size=64,
            is_neox=False, is_nope_first=True, k_pe_cache=self.rope_cache,
        )  # fmt: skip
        return q

    def prefill(self, x: Tensor, lengths: Tensor) -> Tensor:
        indptr = F.pad(lengths.cumsum(0), (1, 0))
        requests, positions = aiter_like.get_batch_indices_positions(indptr, lengths, len(x))
        q, latent, k_pe = self.project(x)
        # Queries with no heads leave only the keys' half of the op. It rotates k_pe in place.
        self.write(latent[:, :0], k_pe[:, :0], latent, k_pe, requests, positions)
        aiter_like.apply_rope_with_cos_sin_cache_inplace(
            positions, q[..., NOPE:], k_pe[:, :0], ROPE, self.angles, is_neox=False
        )
        norm = self.layer.kv_a_layernorm
        expanded = self.layer.kv_b_proj(
            aiter_like.rmsnorm(latent, norm.weight, norm.variance_epsilon)
        )
        k_nope, v = expanded.view(len(x), -1, NOPE + VALUE).split([NOPE, VALUE], -1)
        k = torch.cat([k_nope, k_pe.expand(-1, q.shape[1], -1)], -1)
        out = aiter_like.ragged_attention(q, k, v, indptr, indptr, sm_scale=self.layer.scaling)
        return self.layer.o_proj(out.flatten(1))

    def decode(self, x: Tensor, positions: Tensor) -> Tensor:
        q, latent, k_pe = self.project(x)
        q_latent = (q[..., :NOPE].transpose(0, 1) @ self.key_up).transpose(0, 1)
        requests = torch.arange(len(x), device=DEVICE)
        q = self.write(q_latent, q[..., NOPE:], latent, k_pe, requests, positions)
        out = aiter_like.mla_attention(
            *q.split([LATENT, ROPE], -1), self.latent_cache, self.rope_cache[:, :, 0],
            self.page_table, positions + 1, sm_scale=self.layer.scaling, ckv_scale=self.scales,
        )  # fmt: skip
        values = out.transpose(0, 1) @ self.value_up.mT
        return self.layer.o_proj(values.transpose(0, 1).flatten(1))


def milliseconds(step: Callable[[], object], repeats: int) -> float:
    aiter_like.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    aiter_like.synchronize()
    return (time.perf_counter() - start) / repeats * 1e3


def run_ours(mla: PagedMLA, requests: list[Tensor], repeats: int) -> Run:
    """Here and below, each request's last token is decoded and the rest is its prompt."""
    lengths = torch.tensor([len(x) - 1 for x in requests], device=DEVICE)
    prefill = mla.prefill(torch.cat([x[:-1] for x in requests]), lengths)
    last = torch.stack([x[-1] for x in requests])
    return Run(
        prefill, mla.decode(last, lengths), milliseconds(lambda: mla.decode(last, lengths), repeats)
    )


def causal_forward(layer: Any, rotary: Any, x: Tensor, cache: Any = None) -> Tensor:
    angles = rotary(x, torch.arange(len(x), device=DEVICE)[None])
    mask = x.new_full((1, 1, len(x), len(x)), -torch.inf).triu(1)
    return layer(x[None], angles, mask, cache)[0][0]


def run_in_fp32(layer: Any, rotary: Any, requests: list[Tensor]) -> Run:
    layer = copy.deepcopy(layer).float()
    outs = [causal_forward(layer, rotary, x.float()) for x in requests]
    return Run(torch.cat([out[:-1] for out in outs]), torch.stack([out[-1] for out in outs]))


def run_transformers(layer: Any, rotary: Any, requests: list[Tensor], repeats: int) -> Run:
    """Prompts go one at a time; their caches are then padded on the left into one batch."""
    longest, prefill, keys, values = max(map(len, requests)), [], [], []
    for x in requests:
        cache = DynamicCache()
        prefill.append(causal_forward(layer, rotary, x[:-1], cache))
        keys.append(F.pad(cache.layers[0].keys, (0, 0, longest - len(x), 0)))
        values.append(F.pad(cache.layers[0].values, (0, 0, longest - len(x), 0)))
    cache = DynamicCache()
    cache.update(torch.cat(keys), torch.cat(values), 0)
    last = torch.stack([x[-1:] for x in requests])
    positions = torch.tensor([[len(x) - 1] for x in requests], device=DEVICE)
    is_padding = torch.arange(longest, device=DEVICE) < longest - 1 - positions
    mask, angles = (
        torch.where(is_padding, -torch.inf, 0)[:, None, None].to(BF16),
        rotary(last, positions),
    )

    def step() -> Tensor:
        out = layer(last, angles, mask, cache)[0][:, 0]
        cache.crop(-1)
        return out

    return Run(torch.cat(prefill), step(), milliseconds(step, repeats))


@torch.no_grad()
def compare(widths: dict[str, int], lengths: list[int], repeats: int) -> tuple[Run, dict[str, Run]]:
    """transformers' results in fp32, and those of each way to run the layer in 16 bits."""
    torch.manual_seed(0)
    config = DeepseekV3Config(
        **widths, max_position_embeddings=163840, rope_parameters=YARN, attn_implementation="eager"
    )
    with torch.device(DEVICE):
        layer, rotary = (
            DeepseekV3Attention(config, 0).to(BF16).eval(),
            DeepseekV3RotaryEmbedding(config),
        )
        for weight in layer.parameters():
            weight.normal_(*((1, 0.1) if weight.dim() == 1 else (0, weight.shape[1] ** -0.5)))
        requests = [torch.randn(length, config.hidden_size, dtype=BF16) for length in lengths]
        cos, sin = rotary(torch.empty(0), torch.arange(max(lengths))[None])
    angles = torch.cat([cos[0, :, : ROPE // 2], sin[0, :, : ROPE // 2]], 1)
    runs = {"transformers, eager": run_transformers(layer, rotary, requests, repeats)}
    for name, dtype in (("bf16", BF16), ("fp8", FP8)):
        mla = PagedMLA(layer, angles, len(requests), dtype)
        runs[f"aiter_like, {name} cache"] = run_ours(mla, requests, repeats)
    return run_in_fp32(layer, rotary, requests), runs


def error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def main() -> None:
    widths, lengths, repeats = (
        ({}, [4096] * 32, 20) if DEVICE == "cuda" else (SMALL, [150, 64, 9], 1)
    )
    exact, runs = compare(widths, lengths, repeats)
    where = torch.cuda.get_device_name() if DEVICE == "cuda" else "the simulator"
    print(f"{len(lengths)} requests of up to {max(lengths)} keys on {where}")
    print(
        f"{'relative error against fp32':28}{'prefill':>10}{'decode':>10}{'ms a decode step':>20}"
    )
    for name, run in runs.items():
        errors = f"{error(run.prefill, exact.prefill):10.2%}{error(run.decode, exact.decode):10.2%}"
        print(f"{name:28}{errors}{run.step_ms:20.3f}")
    _, bf16, fp8 = runs.values()
    print(f"the fp8 cache changes the decoded output by {error(fp8.decode, bf16.decode):.2%}")


if __name__ == "__main__":
    main()
