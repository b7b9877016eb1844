"""The norms, RoPE and the paged appends beside the installed FlashInfer."""

import inspect

import pytest
import torch

from aiter_like.compat.flashinfer import norm, page, rope
from aiter_like.testing import assert_same_bits, relative_error
from aiter_like.testing.paged.cases import (
    append_arguments,
    map_tensors,
    rope_append_arguments,
    tensors_of,
)
from aiter_like.testing.reference import raw
from aiter_like.testing.rope.reference import computed_table
from op_tests.awkward import BF16, FP16, OCP, cloned

pytestmark = pytest.mark.gpu


def peer_of(module, name):
    theirs = pytest.importorskip(module.__name__.removeprefix("aiter_like.compat."))
    if not hasattr(theirs, name):
        pytest.skip(f"this release of FlashInfer has no {name}")
    return getattr(theirs, name)


def assert_agree(module, name, arguments, tolerance):
    """Calls both with the same arguments, and compares those and the results."""
    theirs = cloned(arguments)
    expected = peer_of(module, name)(**theirs)
    results = getattr(module, name)(**arguments)
    pairs = tensors_of({**arguments, "": results}), tensors_of({**theirs, "": expected})
    for ours, wanted in zip(*pairs, strict=True):
        if tolerance == 0 or not ours.is_floating_point():
            assert_same_bits(ours, wanted)
        else:
            assert ours.dtype == wanted.dtype
            assert ours.shape == wanted.shape
            assert relative_error(ours, wanted) <= tolerance


def normal(*shape, dtype=BF16):
    return torch.randn(shape, dtype=dtype, device="cuda")


@pytest.mark.parametrize("width", [111, 7168])
@pytest.mark.parametrize("name", norm.__all__)
def test_norms(name, width):
    a = {"input": normal(19, width), "eps": 1e-5}
    if name.startswith("layernorm"):
        a |= {"gemma": normal(width).float(), "beta": normal(width).float()}
    else:
        a["weight"] = normal(width)
    if "add" in name:
        a["residual"] = normal(19, width)
    if "quant" in name:
        a |= {"out": normal(19, width).to(OCP), "scale": torch.full((1,), 0.3, device="cuda")}
    assert_agree(norm, name, a, 1e-2 if "quant" in name else 4e-3)


@pytest.mark.parametrize("rotary_dim", [64, 128])
@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize("name", [name for name in rope.__all__ if name.startswith("apply")])
def test_rope(name, interleave, rotary_dim):
    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device="cuda")

    q, k = normal(9, 8, 128, dtype=FP16), normal(9, 2, 128, dtype=FP16)
    positions = torch.randint(1000, (9,), dtype=torch.int32, device="cuda")
    a = {"q": q, "k": k, "rotary_dim": rotary_dim, "interleave": interleave}
    if "cache" in name:
        table = computed_table(torch.arange(1000, device="cuda"), rotary_dim)
        a = {"positions": positions, "query": q.flatten(1), "key": k.flatten(1), "head_size": 128}
        a |= {"cos_sin_cache": table, "is_neox": not interleave}
    elif "pos_ids" in name:
        a["pos_ids"] = positions
    else:
        a |= {"indptr": ints(0, 4, 4, 9), "offsets": ints(0, 7, 900)}
    assert_agree(rope, name, a, 1e-3)


@pytest.mark.parametrize("is_neox", [False, True])
@pytest.mark.parametrize(
    "shape",
    [{}, {"kv_heads": 2, "nope_dim": 64}, {"kv_heads": 2, "nope_dim": 0, "kv_layout": "HND"}],
)
def test_rope_with_quantisation(shape, is_neox):
    a = rope_append_arguments("cuda", tokens=21, heads=8, is_neox=is_neox, **shape)
    a = map_tensors(a, lambda x: raw(x).zero_().view(OCP) if x.dtype == OCP else x)
    a["batch_indices"][-1] = -1
    assert_agree(rope, "rope_quantize_fp8_append_paged_kv_cache", a, 1e-2)
    shared = inspect.signature(rope.rope_quantize_fp8).parameters
    assert_agree(rope, "rope_quantize_fp8", {k: v for k, v in a.items() if k in shared}, 1e-2)


@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
def test_appends(kv_layout):
    a = append_arguments("cuda", tokens=40, per_request=20, kv_layout=kv_layout)
    assert_agree(page, "append_paged_kv_cache", a, 0)
    a = append_arguments("cuda", tokens=40, per_request=20, kv_heads=None, widths=(512, 64))
    assert_agree(page, "append_paged_mla_kv_cache", a, 0)


def test_batch_indices_and_positions():
    indptr, lengths = (torch.tensor(x, device="cuda").int() for x in ([0, 1, 1, 300], [9, 4, 500]))
    a = {"append_indptr": indptr, "seq_lens": lengths, "nnz": 303}
    assert_agree(page, "get_batch_indices_positions", a, 0)
