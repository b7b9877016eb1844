"""`moe_experts` and `gemm_fp8`."""

import pytest
import torch
from awkward import (
    BF16,
    FNUZ,
    FP16,
    OCP,
    assert_refused,
    assert_skipped_with_fault,
    between_guards,
    every_other,
    expanded,
    misaligned,
)

from aiter_like.ops.moe.experts import gemm_fp8, moe_experts
from aiter_like.ops.moe.routing import moe_route
from aiter_like.testing import assert_same_bits, marked
from aiter_like.testing.experts import reference
from aiter_like.testing.experts.cases import (
    assert_gemm_matches,
    assert_layer_matches,
    gemm_arguments,
    layer_arguments,
    run_and_check_gemm,
    run_and_check_layer,
    some_tokens,
)
from aiter_like.testing.indexer.cases import matrix_e4m3
from aiter_like.testing.reference import raw

quick = pytest.mark.quick


@pytest.fixture
def fp8(device):
    return matrix_e4m3(device)


@pytest.fixture(params=["fp8", "bf16"])
def dtype(request, fp8):
    return fp8 if request.param == "fp8" else BF16


def with_counts(device, counts, dtype, **options):
    """A layer whose experts get these numbers of tokens, in a scrambled order."""
    a = layer_arguments(device, sum(counts), dtype, experts=len(counts), top_k=1, **options)
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return a | {"expert_ids": ids[torch.randperm(len(ids)), None].to(device)}


@quick
def test_every_size_of_tile_matches_float64(device, on_gpu, dtype):
    counts = [1, 0, 16, 17, 33, 65, 129, *([32, 64, 128, 300, 2049] * 5 if on_gpu else [])]
    run_and_check_layer(with_counts(device, counts, dtype, hidden=1152 if on_gpu else 256))


@quick
@pytest.mark.parametrize("dtype", [OCP, FNUZ, BF16, FP16])
@pytest.mark.parametrize(("tokens", "inner"), [(1, 640), (40, 128)])
def test_every_dtype_matches_float64(device, tokens, inner, dtype):
    x_dtype = FP16 if tokens > 1 else BF16
    a = layer_arguments(device, tokens, dtype, experts=2, top_k=1, inner=inner, x_dtype=x_dtype)
    run_and_check_layer(a)


@pytest.mark.parametrize("tokens", [1, 16, 128, 1024, 8192])
@pytest.mark.gpu
def test_a_whole_model_matches_float64(device, dtype, tokens):
    a = layer_arguments(device, tokens, dtype, experts=128, top_k=8, hidden=2048, inner=768)
    out = moe_experts(**a)
    assert_layer_matches(out, a)
    assert_same_bits(moe_experts(**a), out)


@pytest.mark.parametrize("tokens", [2, 70])
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "gelu", "hidden": 8, "inner": 8},
        {"activation": "gelu_tanh", "hidden": 264, "inner": 136, "biases": True},
        {"activation": "swigluoai", "interleaved": True, "inner": 200, "biases": True, "limit": 1},
        {"activation": "swigluoai", "interleaved": False, "hidden": 72, "alpha": 0.5},
    ],
)
def test_activations_biases_and_ragged_edges(device, tokens, options):
    run_and_check_layer(layer_arguments(device, tokens, BF16, experts=2, **options))


def test_fp8_experts_take_biases_and_interleaved_rows(device, fp8):
    options = {"activation": "swigluoai", "interleaved": True, "biases": True, "inner": 256}
    run_and_check_layer(layer_arguments(device, 20, fp8, experts=1, top_k=1, **options))


@pytest.mark.parametrize(("tokens", "num_experts"), [(2100, 2), (600, 100_000)])
def test_all_tokens_may_choose_one_expert(device, tokens, num_experts):
    """With many experts in the model, the tiles are those for a few rows."""
    a = with_counts(device, [0, tokens], BF16, hidden=136, inner=8)
    run_and_check_layer(a | {"num_experts": num_experts})


@quick
def test_many_experts_and_choices_are_sorted(device, on_gpu):
    a = layer_arguments(
        device, 4099 if on_gpu else 457, BF16, experts=1024, top_k=9, hidden=8, inner=8
    )
    if not on_gpu:  # a few experts have all the work, and a token may name one twice
        a["expert_ids"] = torch.tensor([-1, -7, 0, 511, 512, 1023])[a["expert_ids"] % 6]
    run_and_check_layer(a)


def test_ranks_results_add_up_and_idle_experts_are_not_read(device, dtype):
    a = layer_arguments(device, 9, dtype, experts=6)
    a["expert_ids"][a["expert_ids"] == 4] = -1
    a["expert_ids"][0], a["x"][0], a["weights"][0] = -1, torch.nan, torch.nan
    raw(a["w1"])[4] = raw(a["w2"])[4] = -1
    total = 0
    for first in (0, 3):
        own = {
            name: w[first : first + 3]
            for name, w in a.items()
            if name[:2] in ("w1", "w2") and w is not None
        }
        share = a | own | {"first_expert": first, "num_experts": 6}
        assert_layer_matches(out := moe_experts(**share), share)
        total += out.float()
    assert not total[0].any()
    torch.testing.assert_close(total, moe_experts(**a).float(), rtol=0.02, atol=0.05)


def test_an_expert_map_places_experts_anywhere(device):
    a = layer_arguments(device, 9, BF16, experts=3, hidden=8, inner=8, num_experts=6)
    places = torch.tensor([2, -1, 0, -5, 1, -1], device=device)
    out = moe_experts(**a, expert_map=places)
    assert_layer_matches(out, a | {"expert_ids": places[a["expert_ids"]]})
    a["expert_ids"][0, 0] = 1
    bad = a | {"expert_map": places.where(places != -1, 3), "out": out}
    assert_skipped_with_fault(
        moe_experts, bad, a | {"expert_map": places, "out": out * 0}, "expert_map"
    )


def test_an_id_past_the_model_is_a_fault(device):
    a = layer_arguments(device, 3, BF16, hidden=8, inner=8, num_experts=6)
    bad, padded = (a | {"expert_ids": a["expert_ids"].long(), "out": a["x"] * 0} for _ in range(2))
    for id in (6, 2**32 + 1):
        bad["expert_ids"][1, 0], padded["expert_ids"][1, 0] = id, -1
        assert_skipped_with_fault(moe_experts, bad, padded, "expert_ids")


@pytest.mark.parametrize("tokens", [0, 1, 24])
def test_strides_index_types_and_working_in_place_change_no_bit(device, dtype, tokens):
    a = layer_arguments(device, tokens, dtype, experts=2, biases=True)
    a["weights"] = a["weights"].half().float()
    expected = moe_experts(**a)
    others = {"expert_ids": a["expert_ids"].long(), "weights": a["weights"].half()}
    strided, guards = between_guards(a | others, 16)
    assert_same_bits(moe_experts(**strided, out=strided["x"]), expected)
    guards.assert_intact()


def test_x_may_come_quantised(device, fp8):
    a = layer_arguments(device, 5, fp8, experts=2)
    a["x"], a["x_scale"] = reference.quantize_rows(a["x"], fp8)
    run_and_check_layer(a)


def test_nan_in_one_token_reaches_no_other(device, dtype):
    a = layer_arguments(device, 5, dtype, experts=2)
    a["x"][0, 3] = torch.nan
    out = moe_experts(**a)
    assert out[0].isnan().all()
    assert_layer_matches(out[1:], some_tokens(a, torch.arange(1, 5, device=device)))


def test_the_layer_traces_and_refuses_a_backward_pass(device, fp8):
    a = layer_arguments(device, 3, fp8, experts=2)

    def layer(x):
        weights, ids = moe_route(x[:, :2], 1)
        return moe_experts(**a | {"x": x, "weights": weights, "expert_ids": ids})

    assert_same_bits(
        torch.compile(layer, fullgraph=True, backend="aot_eager")(a["x"]), layer(a["x"])
    )
    with pytest.raises(RuntimeError, match="moe_experts"):
        layer(a["x"].requires_grad_()).sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 300])
def test_one_graph_serves_any_routing(device, fp8, tokens):
    a = layer_arguments(device, tokens, fp8, experts=16, hidden=1024)
    moe_experts(**a)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = moe_experts(**a)
    for low, high in ((0, 16), (3, 4), (-1, 0), (-4, 16)):
        a["expert_ids"].random_(low, high)
        graph.replay()
        assert_layer_matches(out, a)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("x", torch.Tensor.float, TypeError, "x must"),
        ("x", misaligned, ValueError, "x must"),
        ("w1", lambda w: w.mT.contiguous().mT, ValueError, "w1 must"),
        ("w1", lambda w: w[:, :128], ValueError, r"w1 must have shape \[experts=4, 2 I=256"),
        ("w2", expanded, ValueError, "w2 must not be expanded"),
        ("w2", lambda w: w.to(BF16), TypeError, "w2 must"),
        ("w1_scale", lambda _: None, ValueError, "w1_scale must be given"),
        ("w2_scale", lambda s: s.mT, ValueError, "w2_scale must have shape"),
        ("weights", lambda w: w[:, :1], ValueError, "weights must have shape"),
        ("expert_ids", torch.Tensor.float, TypeError, "expert_ids must"),
        ("first_expert", lambda _: 4, ValueError, "num_experts must be given"),
        ("num_experts", lambda _: 3, ValueError, "4 experts .* among num_experts=3"),
        ("activation", lambda _: "relu", ValueError, "activation must be"),
        ("out", every_other, ValueError, "out must"),
    ],
)
def test_a_bad_layer_is_refused(device, fp8, name, spoil, error, message):
    a = layer_arguments(device, 2, fp8) | {"out": marked((2, 256), BF16, device)}
    assert_refused(moe_experts, a, name, spoil, error, message)


@quick
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 8, 128), (20, 200, 640), (40, 1800, 128), (200, 520, 256), (0, 8, 128)]
)
def test_dense_products_match_float64(device, fp8, m, n, k):
    a = gemm_arguments(device, m, n, k, fp8)
    a["bias"] = torch.randn(n, device=device).to(FP16)
    strided, guards = between_guards(a | {"out": marked((m, n), FP16, device)}, 16)
    strided["a_scale"] = a["a_scale"].T.contiguous().T
    assert_gemm_matches(gemm_fp8(**strided), a)
    guards.assert_intact()


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 64, 100, 600, 4099])
@pytest.mark.parametrize(("n", "k"), [(7168, 2048), (576, 7168)])
def test_large_dense_products_match_float64(device, fp8, m, n, k):
    run_and_check_gemm(gemm_arguments(device, m, n, k, fp8))


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("a", lambda a: a.to(BF16), TypeError, "a must"),
        ("a", lambda a: a[:, :64], ValueError, "multiple of 128 columns, got 64"),
        ("b", lambda b: b[:4], ValueError, "multiple of 8 rows, got 4"),
        ("a_scale", lambda s: s[:, :1], ValueError, r"a_scale must .*K / 128=2"),
        ("b_scale", torch.Tensor.half, TypeError, "b_scale must"),
        ("out", torch.Tensor.float, TypeError, "out must"),
    ],
)
def test_a_bad_dense_product_is_refused(device, fp8, name, spoil, error, message):
    a = gemm_arguments(device, 2, 8, 256, fp8) | {"out": marked((2, 8), BF16, device)}
    assert_refused(gemm_fp8, a, name, spoil, error, message)
