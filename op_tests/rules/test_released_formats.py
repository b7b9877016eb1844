"""Caches and a benchmark report that commit 93f9e7b wrote still open, with the right values.

Never write the fixtures again with later code. Each cache holds leading columns of `rows`, three
tokens at `slots`. Norms had a weight of 1 and an eps of 0, and every rotation was by 0.
"""

import json
import sys
from pathlib import Path

import pytest
import torch

import aiter_like
from aiter_like import cli
from aiter_like.testing import assert_same_bits

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def saved(device):
    tensors = torch.load(FIXTURES / "caches.pt", weights_only=True)
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def normed(x):
    return x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()


def assert_rounded(found, expected, is_fp8=True):
    """Within half a step of the stored type, and half a step of bf16."""
    rtol, atol = (2**-4 + 2**-8, 1e-3) if is_fp8 else (2**-8, 0)
    torch.testing.assert_close(found.float(), expected.float(), rtol=rtol, atol=atol)


def read(saved, name, layout, **options):
    return aiter_like.dequantize_mla_cache(saved[name], saved["slots"], layout, **options)[:, 0]


def ints(saved, values):
    return torch.tensor(values, device=saved["slots"].device)


@pytest.mark.parametrize(
    ("name", "group_size", "is_nope_first"),
    [
        ("fused-bf16", 64, True),
        ("fused-e4m3-64", 64, True),
        ("fused-e4m3fnuz-32-rope-first", 32, False),
    ],
)
def test_the_fused_ops_caches(saved, name, group_size, is_nope_first):
    options = {"rope_dim": 64, "group_size": group_size, "is_nope_first": is_nope_first}
    expected = normed(saved["rows"][:, :128])
    assert_rounded(read(saved, name, "fused", **options), expected, "e4m3" in name)


def test_concatenated_caches(saved):
    assert_same_bits(read(saved, "concat-bf16", "concat"), saved["rows"][:, :192])
    views = aiter_like.split_mla_cache(
        saved["concat-e4m3"], "concat", rope_dim=64, is_nope_first=True
    )
    entries = torch.cat([views.ckv_cache.float(), views.kpe_cache.float()], -1).flatten(0, 1)
    assert_rounded(entries[saved["slots"]] * 0.5, saved["rows"][:, :192])


@pytest.mark.parametrize(("layout", "width"), [("flashmla_v32", 512), ("flashmla_v4", 448)])
def test_flashmlas_caches(saved, layout, width):
    latent, rope = saved["rows"][:, :width], saved["rows"][:, width : width + 64]
    rows = read(saved, layout, layout)
    assert_rounded(rows[:, :width], latent)
    assert_same_bits(rows[:, width:], rope)
    again = torch.zeros_like(saved[layout])
    aiter_like.quantize_and_cache_mla(latent, rope, again, saved["slots"], layout)
    assert_same_bits(again, saved[layout])


@pytest.mark.parametrize("size", [32, 64])
def test_deepseek_v4s_caches(saved, size):
    options = {"group_size": size, "k_pe_cache": saved["aiter_v4-rope"]}
    rows = read(saved, f"aiter_v4-{size}", "aiter_v4", **options)
    assert_rounded(rows, normed(saved["rows"][:, :512]))


@pytest.mark.parametrize("name", ["indexer", "indexer-preshuffled"])
def test_the_indexers_caches(saved, name):
    keys = saved[name].new_empty(4, 128)
    scales = torch.empty(4, 1, device=keys.device)
    aiter_like.cp_gather_indexer_k_quant_cache(
        saved[name], keys, scales, ints(saved, [[0]]), ints(saved, [0, 4]), name != "indexer"
    )
    assert_rounded((keys.float() * scales)[saved["slots"]], saved["rows"][:, :128])


def keys_and_values(saved):
    return saved["rows"][:, :256].view(3, 2, 2, 64).unbind(1)


@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
def test_appended_caches(saved, kv_layout):
    """The library has no reader for these but attention, so today's writer must agree with them."""
    again, requests = torch.zeros_like(saved[kv_layout]), torch.zeros_like(saved["slots"])
    table = ints(saved, [0]), ints(saved, [0, 1]), None
    aiter_like.append_paged_kv_cache(
        *keys_and_values(saved), requests, saved["slots"], again, *table, kv_layout
    )
    assert_same_bits(again, saved[kv_layout])


def test_a_cast_cache(saved):
    again, scale = torch.zeros_like(saved["flash-e4m3"]), ints(saved, [0.5])
    inputs = keys_and_values(saved)
    aiter_like.reshape_and_cache_flash(
        *inputs, *again.unbind(0), saved["slots"], "fp8", scale, scale
    )
    assert_same_bits(again, saved["flash-e4m3"])
    assert_rounded(again.float()[:, 0, saved["slots"]] * 0.5, torch.stack(inputs))


@pytest.mark.parametrize("name", ["transposed-v", "transposed-v-asm"])
def test_transposed_caches(saved, name):
    inputs = (x[..., :16] for x in keys_and_values(saved))
    keys, values = torch.zeros_like(saved["transposed-k"]), torch.zeros_like(saved[name])
    slots = saved["slots"] * 4
    aiter_like.reshape_and_cache(*inputs, keys, values, slots, "auto", asm_layout="asm" in name)
    assert_same_bits(keys, saved["transposed-k"])
    assert_same_bits(values, saved[name])


@pytest.mark.host
def test_a_benchmark_report(monkeypatch, capsys):
    def shown(*options):
        arguments = ["aiter-like", "bench", "--load", str(FIXTURES / "bench.json"), *options]
        monkeypatch.setattr(sys, "argv", arguments)
        with pytest.raises(SystemExit, match=r"^0$"):
            cli.main()
        return capsys.readouterr().out

    report = json.loads((FIXTURES / "bench.json").read_text())
    assert report["format"] == 1
    assert json.loads(shown("--json")) == report
    lines = (line.strip("| ").split("|") for line in shown().splitlines())
    times = {cells[0].strip(): cells[1].strip() for cells in lines if len(cells) > 1}
    for row in report["rows"]:
        assert times[row["name"]] == f"{row['time_us']:.1f}"
