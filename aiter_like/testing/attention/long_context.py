"""fp8 inputs that are hard on a long request. Each kind aims at one way to lose accuracy.

flat: all scores are nearly equal, so a short accumulator drops the later values.
dominant: the middle key has about half of the weight, so the others' probabilities underflow e4m3.
outliers: four channels are far larger than the rest, so a short accumulator blurs the scores.
real: a model's own queries, keys and values, repeated to fill the shape.

The model is SmolLM2-135M-Instruct, by Hugging Face, under the Apache 2.0 licence
(https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct). model_sample.npz holds 192 queries and
448 keys and values of one of its heads, and build_tools/model_sample.py makes that file.
"""

import math
from pathlib import Path

import numpy
import torch
from torch import Tensor

from aiter_like.device import native_e4m3
from aiter_like.ops.attention.variants import VALUE_DIMS
from aiter_like.testing.mla.cases import Arguments
from aiter_like.testing.reference import cast, raw

KINDS = ("flat", "dominant", "outliers", "real")
SAMPLE = Path(__file__).with_name("model_sample.npz")

Shape = tuple[int, int, int]  # rows, heads, width


def _tiled(sample: Tensor, shape: Shape) -> Tensor:
    """The sample's first row comes once: among the keys, that is the model's attention sink."""
    rows, heads, width = shape
    at = torch.arange(rows * heads, device=sample.device).view(rows, heads) % (len(sample) - 1) + 1
    at[0] = 0
    return sample[at].repeat(1, 1, width // sample.shape[1])


def _inputs(kind: str, device: torch.device, *shapes: Shape) -> list[Tensor]:
    """Queries, keys and values in fp32, for scores that are scaled by `width ** -0.5`."""
    keys, _, width = shapes[1]
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {KINDS}, got {kind!r}")
    if kind == "real":
        with numpy.load(SAMPLE) as saved:
            samples = [torch.from_numpy(saved[name]).to(device).float() for name in "qkv"]
        q, k, v = map(_tiled, samples, shapes)
        return [q * (samples[0].shape[1] / width) ** 0.5, k, v]  # keeps the model's scores
    q, k, v = (torch.randn(shape, device=device) for shape in shapes)
    if kind == "flat":
        q *= 0.05
    elif kind == "dominant":
        direction = torch.randn(width, device=device).sign()
        q += direction
        k[keys // 2] = direction * (math.log(keys) + 1) / width**0.5
    else:
        channels = slice(3, None, width // 4)
        q[..., channels] *= 5
        k[..., channels] = 20 + 2 * k[..., channels]
    # Real keys and values have a mean in each channel. Without one, a lost value would cost little.
    return [q, k + torch.randn_like(k[0]), v + torch.randn_like(v[0])]


def _quantized(x: Tensor) -> tuple[Tensor, Tensor]:
    dtype = native_e4m3(x.device)
    scale = x.abs().amax().view(1) / torch.finfo(dtype).max
    return cast(x / scale, dtype), scale


def _paged(page_size: int, queries: int, *rows: Tensor) -> tuple[list[Tensor], Arguments]:
    """One request on shuffled pages. The end of its last page is zero."""
    keys, device = len(rows[0]), rows[0].device
    table = torch.randperm(-(-keys // page_size), device=device)
    at = torch.arange(keys, device=device)
    caches = [raw(x).new_zeros(len(table), page_size, *x.shape[1:]) for x in rows]
    for cache, x in zip(caches, rows, strict=True):
        cache[table[at // page_size], at % page_size] = raw(x)
    table = table.int()
    return [cache.view(rows[0].dtype) for cache in caches], {
        "page_table": table[None],
        "kv_lens": table.new_tensor([keys]),
        "qo_indptr": None if queries == 1 else table.new_tensor([0, queries]),
    }


def long_gqa_arguments(
    device: torch.device | str,
    kind: str,
    keys: int = 131072,
    queries: int = 1,
    *,
    heads: int = 16,
    kv_heads: int = 2,
    head_dim: int = 128,
    page_size: int = 16,
) -> Arguments:
    """For `paged_attention`: one request, with e4m3 queries and cache."""
    widths = head_dim, VALUE_DIMS[head_dim]
    shapes = (queries, heads, head_dim), *((keys, kv_heads, width) for width in widths)
    inputs = _inputs(kind, torch.device(device), *shapes)
    (q, q_scale), (k, k_scale), (v, v_scale) = map(_quantized, inputs)
    (k_cache, v_cache), request = _paged(page_size, queries, k, v)
    scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    return {"q": q, "k_cache": k_cache, "v_cache": v_cache, **request, **scales}


def long_mla_arguments(
    device: torch.device | str,
    kind: str,
    keys: int = 131072,
    queries: int = 1,
    *,
    heads: int = 16,
    page_size: int = 64,
) -> Arguments:
    """For `mla_attention`: one request, with e4m3 queries and cache of 512 + 64, one scale each."""
    shapes = (queries, heads, 576), (keys, 1, 576), (1, 1, 64)  # the keys are the values
    inputs = _inputs(kind, torch.device(device), *shapes)
    (q, q_scale), (k, k_scale) = map(_quantized, inputs[:2])
    (cache,), request = _paged(page_size, queries, k[:, 0])
    return {
        "q_nope": q[..., :512],
        "q_pe": q[..., 512:],
        "ckv_cache": cache[..., :512],
        "kpe_cache": cache[..., 512:],
        **request,
        "sm_scale": 576**-0.5,
        "q_scale": q_scale,
        "ckv_scale": k_scale,
        "kpe_scale": k_scale,
    }
