"""The adapters as a whole: their signatures beside the peers', and aiter's helpers."""

import enum
import importlib
import inspect
import logging
import math
import pkgutil
import re
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import peer_signatures
import pytest
import torch

from aiter_like import compat
from aiter_like.compat import aiter, flashinfer
from aiter_like.compat.aiter.test_common import benchmark, checkAllclose, perftest, run_perftest

pytestmark = pytest.mark.host

PREFIX = "aiter_like.compat."
FLASHINFER_MODULES = [flashinfer.__name__] + [
    module.name
    for module in pkgutil.walk_packages(flashinfer.__path__, f"{flashinfer.__name__}.")
    if "._" not in module.name
]


def parameters(function):
    """The named ones. FlashInfer passes `*args` on to kernels that its callers compile."""
    named = inspect.signature(function).parameters.values()
    return [p for p in named if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def differences(name, ours, theirs):
    """Ours must take every call that theirs does, with the same defaults."""
    if isinstance(ours, enum.EnumMeta):
        if {m.name: m.value for m in ours} != {m.name: m.value for m in theirs}:
            yield f"{name}: other members"
    elif inspect.isclass(ours):
        for method, function in inspect.getmembers(ours, inspect.isfunction):
            if method == "__init__" or (not method.startswith("_") and hasattr(theirs, method)):
                yield from differences(f"{name}.{method}", function, getattr(theirs, method))
    elif callable(ours):
        mine, wanted = parameters(ours), parameters(theirs)
        defaults = {p.name: p.default for p in mine}
        for p in wanted:
            if p.name not in defaults:
                yield f"{name}: no {p.name}"
            elif p.default is not p.empty and defaults[p.name] != p.default:
                yield f"{name}: {p.name} defaults to {defaults[p.name]!r}, not {p.default!r}"
        extra = {p.name for p in mine if p.default is p.empty} - {p.name for p in wanted}
        order, their_order = (
            [p.name for p in ps if p.kind != p.KEYWORD_ONLY] for ps in (mine, wanted)
        )
        if extra or order[: len(their_order)] != their_order:
            yield f"{name}: takes {order}, not {their_order}"


@pytest.mark.parametrize("module", FLASHINFER_MODULES)
def test_signatures_are_the_installed_flashinfers(module):
    ours = importlib.import_module(module)
    theirs = pytest.importorskip(module.removeprefix(PREFIX), exc_type=ImportError)
    shared = [name for name in ours.__all__ if hasattr(theirs, name)]  # no version has them all
    names = [name for name in shared if not inspect.ismodule(getattr(ours, name))]
    assert [
        difference
        for name in names
        for difference in differences(name, getattr(ours, name), getattr(theirs, name))
    ] == []


def test_signatures_are_the_recorded_ones():
    lines = Path(peer_signatures.__file__).with_suffix(".txt").read_text().splitlines()[1:]
    recorded = dict(line.removesuffix(")").partition("(")[::2] for line in lines)
    defaults = vars(aiter) | {"torch": torch, "TopKTieBreak": flashinfer.TopKTieBreak}
    defaults["SfLayout"] = SimpleNamespace(layout_linear=2)
    found = [
        f"{module}.{name}: not in the peer"
        for module, name, _ in peer_signatures.exports()
        if not module.startswith("aiter") and f"{module}.{name}" not in recorded
    ]
    for name, text in recorded.items():
        if text:
            found += differences(
                name, attrgetter(name)(compat), eval(f"lambda {text}: 0", defaults)
            )
    assert not found, "\n".join(found)


def test_the_signature_comparison_sees_each_kind_of_difference():
    def theirs(a, b=1, *args, c=2): ...

    assert not list(differences("f", lambda a, b=1, *, c=2, d=3: None, theirs))
    for ours in (
        lambda a, b=1: 0,
        lambda a, b=0, c=2: 0,
        lambda a, c=2, b=1: 0,
        lambda a, b=1, *, c=2, d: 0,
    ):
        assert list(differences("f", ours, theirs))


def test_the_porting_page_lists_every_adapter_and_no_other():
    page = (Path(__file__).parents[2] / "docs/porting.md").read_text()
    listed = set()
    for section in page.split("\n## ")[1:-1]:  # the last is TVM's, which exports nothing
        peer = "aiter_like." + re.search(r"`(compat\.\w+)`", section)[1]
        for row in re.findall(r"^\| (`.*) \|$", section, re.MULTILINE):
            cells = row.split("|")
            module = f"{peer}.{cells.pop(0).strip('` ')}" if "| Module |" in section else peer
            names = re.findall(r"`([a-zA-Z]\w*)`", cells[0])
            twins = [f"{name}_inplace" for name in names if "`_inplace`" in cells[0]]
            listed |= {getattr(importlib.import_module(module), name) for name in names + twins}
    for found in pkgutil.walk_packages(compat.__path__, PREFIX):
        if found.name.split(".")[2] not in ("transformers", "tvm"):
            module = importlib.import_module(found.name)
            exported = {getattr(module, name) for name in getattr(module, "__all__", ())}
            assert {x for x in exported - listed if not inspect.ismodule(x)} == set()


def test_flashinfers_top_k_binding_writes_into_its_outputs(device):
    binding = flashinfer.topk.radix_topk
    x = torch.tensor([[3.0, 9, 1, 7]], device=device)
    indices, values = x.new_zeros((1, 2), dtype=torch.int32), x.new_zeros((1, 2))
    binding(x, indices, values, None, 2)
    assert (indices.tolist(), values.tolist()) == ([[1, 3]], [[9, 7]])
    with pytest.raises(ValueError, match=r"must have shape .*3\], got \[1, 2\]"):
        binding(x, indices, values, None, 3)
    with pytest.raises(ValueError, match="must not overlap"):
        binding(x, indices, indices.view(torch.float32), None, 2)
    assert indices.tolist() == [[1, 3]]


def test_flashinfers_top_k_transforms(device):
    x = torch.tensor([[3.0, 9, 1, 7, 8], [5, 4, 6, 2, 0], [1, 1, 1, 9, 9]], device=device)
    lengths, starts, rows = torch.tensor([[4, 1, 3], [1, 2, 0], [1, 0, 1]], device=device).int()
    table = torch.tensor([[10, 11, 12, 13, 14], [20, 21, 22, 23, 24]], device=device).int()
    ragged = flashinfer.top_k_ragged_transform(x, starts * 100, lengths, 2, row_starts=starts)
    assert (ragged.tolist(), ragged.dtype) == ([[100, 103], [200, -1], [0, 1]], torch.int32)
    transform, last = flashinfer.top_k_page_table_transform, flashinfer.TopKTieBreak.LARGE
    slots = transform(x, table, lengths, 2, rows, tie_break=last, row_starts=starts)
    assert slots.tolist() == [[21, 24], [12, -1], [21, 22]]
    out, raw = torch.empty(2, 3, 2, dtype=torch.int32, device=device)
    assert transform(x, table, lengths, 2, rows, page_size=2, out=out, out_raw_indices=raw) is out
    assert out.tolist() == [[41, 43], [20, -1], [40, 41]]
    assert raw.tolist() == [[1, 3], [0, -1], [0, 1]]
    with pytest.raises(ValueError, match="page_table_row_starts must be a tensor"):
        transform(x, table, lengths, 2, rows, row_starts=starts, page_size=2)
    with pytest.raises(ValueError, match="must not overlap"):
        transform(x, table, lengths, 2, rows, out=out, out_raw_indices=out)


def test_flashinfers_further_keywords_are_hints_or_refused(device):
    probs = torch.tensor([[0.1, 0.7, 0.2]], device=device)
    sample = flashinfer.top_k_top_p_sampling_from_probs
    assert sample(probs, 1, 1.0, top_k_max=1, batch_invariant=False).item() == 1
    assert flashinfer.top_k_renorm_probs(probs, 1, True).tolist() == [[0, 1, 0]]
    for keywords in ({"batch_invariant": True}, {"out": probs}):
        with pytest.raises(NotImplementedError, match=f"from_probs: {min(keywords)} is not supp"):
            sample(probs, 1, 1.0, **keywords)
    with pytest.raises(TypeError, match="positional"):
        flashinfer.top_k_renorm_probs(probs, 1, True, True)


def test_flashinfers_layernorm_quant(device):
    x, (weight, bias) = torch.randn(3, 64).bfloat16().to(device), torch.randn(2, 64, device=device)
    out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    flashinfer.layernorm_quant(out, x, weight, bias, 0.25)
    exact = torch.layer_norm(x.double(), (64,), weight.double(), bias.double(), 1e-6) / 0.25
    torch.testing.assert_close(out.double(), exact, rtol=2**-4, atol=2**-10)


def test_a_program_for_aiter_runs(device):
    @perftest(num_iters=3)
    def normed(x, weight):
        return aiter.rms_norm(x, weight, 1e-6)

    @benchmark()
    def row(tokens, dtype=aiter.dtypes.bf16):
        x = torch.randn(tokens, 128, dtype=dtype, device=device)
        out, us = normed(x, x[0])
        quantized, scales = aiter.per_group_quant_hip(out, quant_dtype=aiter.dtypes.fp8)
        expected = torch.rms_norm(x.float(), (128,), x[0].float(), 1e-6)
        return {"us": us, "err": checkAllclose(quantized.float() * scales, expected, rtol=0.07)}

    result = row(5)
    assert result.pop("us") > 0
    assert result == {"tokens": 5, "dtype": torch.bfloat16, "err": 0}


def test_check_allclose_logs_and_raises_only_when_asked(caplog):
    a, b = torch.ones(2, 100)
    a[:4] = 1.25
    with caplog.at_level(logging.INFO, "aiter"):
        assert checkAllclose(b, b) == 0
        assert checkAllclose(a, b, catastrophic_check=True, max_abs_delta=0.25) == 0.04
        assert checkAllclose(a, b, tol_err_ratio=0.03, msg="op ") == 0.04
        assert checkAllclose(a, b, printLog=False) == 0.04
    assert [line.split("] ")[1].split(":")[0] for line in caplog.messages] == [
        "passed",
        "warning",
        "failed",
    ]
    with pytest.raises(AssertionError, match=r"4 of 100 elements differ, by up to 0\.25"):
        checkAllclose(a, b, max_abs_delta=0.2)
    for value in (1.6, math.nan):
        a[0] = value
        with pytest.raises(AssertionError):
            checkAllclose(a, b, catastrophic_check=True)


@pytest.mark.parametrize("options", [{}, {"use_cuda_event": True}, {"testGraph": True}])
def test_the_timer_rotates_copies_and_ends_on_the_callers_arguments(device, options):
    x = torch.zeros(4, device=device)
    result, us = run_perftest(
        torch.Tensor.add_, x, other=1, num_iters=7, num_rotate_args=3, **options
    )
    assert result is x
    assert us > 0
    assert x.tolist() == [2 + 3] * 4
    with pytest.raises(NotImplementedError, match="needTrace"):
        run_perftest(torch.neg, x, needTrace=True)
