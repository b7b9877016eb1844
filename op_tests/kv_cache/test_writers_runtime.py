"""The norms, RoPE and the cache writers under torch.compile and in graphs."""

import re
from functools import partial

import pytest
import torch

import aiter_like
from aiter_like.compat.aiter.ops import fused_qk_norm_rope_cache_quant, quant, rmsnorm
from aiter_like.testing import assert_same_bits
from aiter_like.testing.cache.cases import fused_arguments
from aiter_like.testing.formats import FP4
from aiter_like.testing.paged import cases as paged
from aiter_like.testing.paged.cases import map_tensors, tensors_of
from aiter_like.testing.quantize import cases as quantize
from aiter_like.testing.reference import raw
from aiter_like.testing.rope import norm_rope
from op_tests.awkward import BF16, OCP, cloned


def named(names, **more):
    """Makes the arguments of these names, from tensors that fit each other."""

    def make(device):
        def normal(*shape):
            return torch.randn(shape, device=device).to(BF16)

        ids = torch.arange(5, device=device)
        every = {
            **{name: normal(5, 128) for name in ("input", "residual", "residual_in", "x")},
            **{name: normal(5, 128) for name in ("out", "residual_out", "query", "key")},
            **{name: normal(128) for name in ("weight", "gemma", "beta")},
            **{name: normal(5, 2, 64) for name in ("q", "k", "q_rope", "k_rope", "q_nope")},
            **{name: ids[::2].clone() for name in ("indptr", "append_indptr")},
            **{name: ids[2:4].clone() for name in ("offsets", "seq_lens")},
            **{name: ids.flip(0) for name in ("pos_ids", "positions")},
            "cos_sin_cache": normal(5, 64).float(),
            "scale": torch.ones(5, 1, device=device),
        }
        every |= {"k_nope": normal(5, 2, 48), "k_pe": normal(5, 16)}
        every |= {name: normal(5, 16) for name in ("cos", "sin")}
        if "query:heads" in names:
            every["query"] = every["q"]
        if "out:fp8" in names:
            every["out"] = every["out"].to(OCP)
        return {name: every[name] for name in re.sub(r":\w+", "", names).split()} | more

    return make


def dense(make):
    """Each tensor with memory of its own."""
    return lambda device: cloned(make(device))


def context(device):
    a = quantize.flashmla_arguments(device, "flashmla_v32_fp4", tokens=32, page_size=16)
    aiter_like.quantize_and_cache_mla(**a)
    table, ends = (torch.tensor(x, device=device) for x in ([[2, 0]], [0, 20]))
    out = torch.zeros(20, 576, dtype=BF16, device=device)
    named = {name: a[name] for name in ("kv_cache", "layout")}
    return named | {"block_table": table, "cu_seq_lens": ends, "out": out}


def without_buffers(device):
    return {k: v for k, v in quantize.v4_arguments(device).items() if not k.endswith("buff")}


OURS = {
    "rmsnorm": named("input weight out"),
    "gemma_rmsnorm": named("input weight out"),
    "fused_add_rmsnorm": named("input residual weight"),
    "gemma_fused_add_rmsnorm": named("input residual weight"),
    "rmsnorm_quant": named("out:fp8 input weight", scale=0.5),
    "fused_add_rmsnorm_quant": named("out:fp8 input residual weight", scale=0.5),
    "layernorm": named("input gemma beta"),
    **{
        f"apply_{kind}{form}{inplace}": named(f"q k {where}")
        for kind in ("rope", "llama31_rope")
        for form, where in (("", "indptr offsets"), ("_pos_ids", "pos_ids"))
        for inplace in ("", "_inplace")
    },
    **{
        f"apply_rope_with_cos_sin_cache{inplace}": named(
            "positions query key cos_sin_cache", head_size=64
        )
        for inplace in ("", "_inplace")
    },
    "rope_quantize_fp8": named("q_rope k_rope q_nope cos_sin_cache pos_ids", k_nope=None),
    "rope_quantize_fp8_append_paged_kv_cache": paged.rope_append_arguments,
    "fused_qk_rope_concat_and_cache_mla": paged.rope_concat_arguments,
    "get_batch_indices_positions": named("append_indptr seq_lens", nnz=6),
    "append_paged_kv_cache": paged.append_arguments,
    "append_paged_mla_kv_cache": partial(paged.append_arguments, kv_heads=None),
    **{
        name: partial(paged.slot_arguments, op=name, cache_dtype=OCP)
        for name in ("concat_and_cache_mla", "reshape_and_cache", "reshape_and_cache_flash")
    },
    "dynamic_per_group_scaled_quant": quantize.group_arguments,
    "quantize_and_cache_mla": partial(quantize.flashmla_arguments, layout="flashmla_v4"),
    "indexer_k_quant_and_cache": quantize.indexer_arguments,
    "cp_gather_indexer_k_quant_cache": quantize.gather_arguments,
    "fused_qk_norm_rope_group_quant": partial(quantize.v4_arguments, q_dtype=OCP),
    "fused_kv_norm_rope_group_quant": partial(quantize.v4_arguments, heads=None),
    "layernorm_quant": named("out:fp8 input gemma beta", scale=0.5),
    "apply_rope_with_tables": named("positions query:heads cos sin", key=None),
    "concat_mla_k": named("k k_nope k_pe"),
    "fused_qk_norm_rope_and_cache": dense(norm_rope.gqa_arguments),
    "fused_mla_norm_rope_and_cache": dense(norm_rope.mla_arguments),
    "quantize_and_cache_kv": dense(partial(quantize.kv_arguments, layout="nvfp4")),
    "fused_qk_norm_rope_group_quant_concat_and_cache_mla": partial(
        fused_arguments, cache_dtype=FP4, q_dtype=FP4, group_size=32
    ),
    "gather_mla_cache": context,
}
AITERS = [
    (rmsnorm.add_rmsnorm, named("out input residual_in residual_out weight", epsilon=0.1)),
    (rmsnorm.rmsnorm_quant, named("out:fp8 input scale weight", epsilon=0.1)),
    (quant.per_group_quant_hip, named("x")),
    (fused_qk_norm_rope_cache_quant.fused_qk_norm_rope_group_quant, without_buffers),
]
every_op = pytest.mark.parametrize(
    ("op", "make"),
    [pytest.param(getattr(aiter_like, name), make, id=name) for name, make in OURS.items()]
    + [pytest.param(op, make, id=f"aiter.{op.__name__}") for op, make in AITERS],
)


def assert_alike(arguments, results, expected_arguments, expected_results):
    ours = tensors_of({**arguments, "results": results})
    theirs = tensors_of({**expected_arguments, "results": expected_results})
    for actual, expected in zip(ours, theirs, strict=True):
        assert_same_bits(actual, expected)


def without_nan(x):
    """A trace may copy a tensor, and NaN has many forms."""
    return x if x.dtype == FP4 else raw(x).masked_fill(x.float().isnan(), 0).view(x.dtype)


@every_op
def test_torch_compile_traces_the_op(device, compile_backend, op, make):
    traced = map_tensors(make(device), without_nan)
    eager = cloned(traced)
    torch.compiler.reset()
    results = torch.compile(op, fullgraph=True, backend=compile_backend)(**traced)
    assert_alike(traced, results, eager, op(**eager))


@pytest.mark.gpu
@every_op
def test_a_graph_replays_on_new_contents(device, op, make):
    """Capturing also fails if the op synchronises or leaves the current stream."""
    fresh = make(device)
    captured = map_tensors(fresh, lambda x: raw(x).clone().zero_().view(x.dtype))
    op(**cloned(fresh))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = op(**captured)
    for old, new in zip(tensors_of(captured), tensors_of(fresh), strict=True):
        raw(old).copy_(raw(new))
    graph.replay()
    assert_alike(captured, results, fresh, op(**fresh))


@pytest.mark.gpu
@every_op
def test_nothing_is_allocated_but_the_outputs(device, op, make):
    arguments = make(device)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    results = op(**arguments)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"] - before
    given = {x.data_ptr() for x in tensors_of(arguments)}
    outputs = {x.data_ptr() for x in tensors_of({"results": results}) if x.numel()}
    assert allocations == len(outputs - given)


@pytest.mark.gpu
def test_overlapping_launches_see_each_other(device):
    """With programmatic dependent launch, each norm still reads what the one before it wrote."""
    x, residual = torch.ones(2, 300, 4096, dtype=BF16, device=device)
    weight = x[0].clone()
    aiter_like.rmsnorm(x, weight)
    torch.cuda._sleep(20_000_000)
    for _ in range(200):
        aiter_like.fused_add_rmsnorm(x, residual, weight, enable_pdl=True)
    assert (residual == 201).all()
