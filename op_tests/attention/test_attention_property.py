"""Head sizes, masks, windows, biases, dtypes and page sizes, drawn together, against float64."""

import random

import pytest
import torch

from aiter_like.ops.attention.variants import FP8
from aiter_like.testing import Guards, assert_same_bits, marked
from aiter_like.testing.attention.cases import (
    attention_arguments,
    attention_plan,
    packed,
    run_and_check_attention,
    run_attention,
    with_group_scales,
)
from aiter_like.testing.formats import FP4

# By module. Between them the simulator builds every width and both dtypes.
HEAD_SIZES = {
    (torch.bfloat16, 128): [(128, 128), (128, 128), (72, 72), (80, 80), (96, 96), (64, 112)],
    (torch.float16, 64): [(64, 64), (64, 64), (8, 32), (32, 32), (48, 16), (24, 56)],
    (torch.bfloat16, 192): [(192, 128), (144, 80), (136, 32)],
    (torch.bfloat16, 256): [(256, 256), (160, 160), (32, 208), (200, 136)],
    (torch.bfloat16, 512): [(512, 512), (320, 256), (64, 400), (264, 264)],
}


def draw_arguments(device, seed, dtype, sizes):
    rng, on_gpu = random.Random(seed), device.type == "cuda"
    torch.manual_seed(seed)

    def draw(*choices):
        return rng.choice(choices)

    def length(most):
        return draw(0, rng.randint(1, most), *[rng.randint(most // 2, most)] * 3)

    def table(queries):
        """The leading axes of a tensor with a row for each query."""
        return draw(1, batch), draw(1, kv_heads, heads), queries

    batch = draw(1, 2, 3)
    kv_lens = [length(1500 if on_gpu else 200) for _ in range(batch)]
    q_lens = draw(None, [2] * batch, *[[length(400 if on_gpu else 30) for _ in kv_lens]] * 2)
    kv_heads = draw(1, 2, 3, 12) if on_gpu else draw(1, 2, 3)
    heads = kv_heads * draw(1, 2, 4, 7, 20 // kv_heads)
    head_dim, value_dim = draw(*sizes)
    cache_dtype = draw(None, None, None, FP8[0], *FP8) if (head_dim | value_dim) % 16 == 0 else None
    per_head = torch.rand(batch, kv_heads) + 0.5
    options = {
        "causal": draw(True, True, False, torch.rand(batch) < 0.5),
        "window_left": draw(-1, -1, -1, 0, 37, 130),
        "logits_soft_cap": draw(None, None, None, 1.5, 1e4),
        "k_scale": draw(None, 0.7, per_head[0], per_head),
        "v_scale": draw(None, 2.0, per_head[0, 0], per_head),
        "sinks": draw(None, (torch.randn(heads) * 3).to(draw(torch.float32, dtype))),
        "batch_invariant": draw(False, False, True),
        "max_query_len": draw(None, None, 2, 1000),
    }
    queries = q_lens or [1] * batch
    tokens, lq, lk = sum(queries), max(*queries, 1) + draw(0, 1), max(kv_lens) + draw(0, 5)
    for kind in rng.sample(["chunks", "ranges", "tree", "alibi", "bias"], draw(0, 0, 1, 1, 2)):
        if kind == "chunks":
            options["chunk_size"] = draw(1, 24, 64, 100)
        elif kind == "ranges":
            ends = torch.randint(-2, lk + 3, (batch, 3, 2))
            options["bidirectional_ranges"] = ends
        elif kind == "tree":
            columns = draw(2, lq)
            options["tree_mask"] = torch.rand(tokens, columns) < 0.6
        elif kind == "alibi":
            slopes = torch.rand(batch, heads) / 8
            options["alibi_slopes"] = draw(slopes, slopes[0])
            options["symmetric_alibi"] = draw(False, True)
        elif kind == "bias":
            bias = torch.randn(*table(draw(1, lq)), lk)
            bias[bias < -1] = -torch.inf
            options["bias"] = bias.to(draw(dtype, torch.float32))

    kind = draw("none", "none", "flat", "dense", "blocks")
    if kind == "flat":
        masks = [torch.rand(shape) < 0.4 for shape in zip(queries, kv_lens, strict=True)]
        options["mask"] = draw(packed(masks), torch.cat([mask.flatten() for mask in masks]))
    elif kind == "dense":
        shown = torch.rand(*table(draw(1, lq)), lk) < draw(0.4, 1.0)
        options["mask"] = shown & (torch.rand(lk // 50 + 1) < 0.7).repeat_interleave(50)[:lk]
    elif kind == "blocks":
        rows, keys = options["block_size"] = draw(1, 3, 16, 128), draw(1, 20, 32, 64, 128)
        shape = draw((tokens, draw(1, kv_heads, heads)), table(-(-lq // rows)))
        options["block_indices"] = torch.randint(-1, lk // keys + 2, (*shape, draw(1, 3, 9)))
    looks_ahead = options["causal"] is not True or kind == "flat"
    options["window_right"] = draw(-1, -1, 0, 1, 9, 140, 2**40) if looks_ahead else draw(-1, 0)
    a = attention_arguments(
        device, kv_lens, q_lens, heads=heads, kv_heads=kv_heads, head_dim=head_dim,
        value_dim=value_dim, dtype=dtype, page_size=draw(None, 1, 3, 8, 16, 48, 256),
        head_major=draw(False, True), flat=draw(False, True), cache_dtype=cache_dtype,
        has_fp8_queries=draw(False, False, True), index_dtype=draw(torch.int32, torch.int64),
        **{name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()},
    )  # fmt: skip
    if cache_dtype is None and (head_dim | value_dim) % 16 == 0 and draw(False, False, True):
        a = with_group_scales(
            a, FP4 if (head_dim | value_dim) % 64 == 0 and draw(0, 1, 1) else draw(*FP8)
        )
    a["out"] = marked((tokens, heads, value_dim), dtype, device)
    if a["q"].itemsize > 1:
        a["plan"] = draw(None, attention_plan(a))
    return a


def check_seeds(device, module, seeds):
    for seed in seeds:
        a, guards = draw_arguments(device, seed, module[0], HEAD_SIZES[module]), Guards()
        a["out"], a["q"] = guards.around(a["out"]), guards.around(a["q"])
        try:
            assert run_and_check_attention(a)[0] is a["out"]
        except AssertionError as error:
            raise AssertionError(f"with seed {seed}: {error}") from error
        guards.assert_intact()


@pytest.mark.parametrize("module", HEAD_SIZES, ids=str)
def test_any_options_match_and_stay_inside_the_output(device, on_gpu, module):
    first = 1000 * module[1]
    check_seeds(device, module, range(first, first + (100 if on_gpu else 4000 // module[1] + 6)))


@pytest.mark.quick
def test_some_options_match_on_every_target(device):
    check_seeds(device, (torch.bfloat16, 128), range(16))


def test_values_of_8(device):
    """Over 8 values, about one row in 30,000 exceeds the tolerance by chance. So these are few."""
    torch.manual_seed(0)
    run_and_check_attention(attention_arguments(device, [150, 70], [20, 1], value_dim=8))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("sizes", "heads", "page_size"), [((72, 72), 3, None), ((72, 40), 9, 1), ((88, 56), 6, 16)]
)
def test_a_head_that_starts_mid_sector_ignores_the_head_before(device, sizes, heads, page_size):
    """Hopper moves the rows of such a head, here the second, by 16 bytes."""
    shape = {"heads": heads, "kv_heads": 3, "head_dim": sizes[0], "value_dim": sizes[1]}
    a = attention_arguments(device, [150, 40], [70, 33], page_size=page_size, **shape)
    expected, guards, group = run_and_check_attention(a)[0], Guards(), heads // 3
    for name in ("k_cache", "v_cache") if page_size else ("k", "v"):
        a[name][..., 0, :] = torch.nan
    a["q"][:, :group] = torch.nan
    a["out"] = guards.around(marked(expected.shape, expected.dtype, device))
    assert_same_bits(run_attention(a)[0][:, group:], expected[:, group:])
    guards.assert_intact()
