"""The fused MLA cache op and the gather: what they compute."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import aiter_like
from aiter_like import fused_qk_norm_rope_group_quant_concat_and_cache_mla as fused
from aiter_like.testing import MARKER, Guards, assert_same_bits, marked
from aiter_like.testing.cache import reference
from aiter_like.testing.cache.cases import WRITTEN, cloned, fused_arguments, run_and_check_fused
from aiter_like.testing.reference import cast, raw

BF16, FP16 = torch.bfloat16, torch.float16
OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
PAIRINGS = [(None, None), *((c, q) for c in (OCP, FNUZ) for q in (None, OCP, FNUZ))]

pytestmark = pytest.mark.quick
USUAL = {"rope_dim": 64, "group_size": 64, "is_nope_first": True}


@pytest.mark.parametrize("has_q_weight", [True, False])
@pytest.mark.parametrize(("cache_dtype", "q_dtype"), PAIRINGS)
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_dtype_pairing(device, dtype, cache_dtype, q_dtype, has_q_weight):
    for is_neox, is_nope_first in [(True, True), (False, True), (True, False), (False, False)]:
        arguments = fused_arguments(
            device,
            dtype=dtype,
            cache_dtype=cache_dtype,
            q_dtype=q_dtype,
            has_q_weight=has_q_weight,
            is_neox=is_neox,
            is_nope_first=is_nope_first,
        )
        run_and_check_fused(arguments)


@pytest.mark.parametrize("rope_dim", [32, 64, 128])
@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_every_width(device, group_size, rope_dim):
    for latent_dim in range(group_size, 1025, group_size):
        sizes = {"latent_dim": latent_dim, "rope_dim": rope_dim, "group_size": group_size}
        run_and_check_fused(
            fused_arguments(device, tokens=2, q_dtype=OCP, max_positions=9, **sizes)
        )


@given(data=st.data())
def test_shapes_strides_and_padding_between_guards(device, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    group_size, (cache_dtype, q_dtype) = pick(32, 64, 128), pick(*PAIRINGS)
    tokens = data.draw(st.integers(1, 9))
    torch.manual_seed(tokens)
    arguments = fused_arguments(
        device,
        tokens=tokens,
        heads=pick(1, 2, 5, 16),
        kv_heads=pick(1, 2, 3),
        latent_dim=group_size * data.draw(st.integers(1, 1024 // group_size)),
        rope_dim=pick(32, 64, 128),
        page_size=pick(1, 3, 16, 48),
        dtype=pick(BF16, FP16),
        cache_dtype=cache_dtype,
        q_dtype=q_dtype,
        table_dtype=pick(None, torch.float32),
        index_dtype=pick(torch.int32, torch.int64),
        has_q_weight=pick(True, False),
        has_k_pe_cache=pick(True, False),
        group_size=group_size,
        is_neox=pick(True, False),
        is_nope_first=pick(True, False),
        max_positions=50,
    )
    padding = data.draw(st.lists(st.integers(0, tokens - 1)))
    arguments["slot_mapping"][padding] = pick(-1, -7)
    arguments["positions"][padding] = pick(-1, 2**31 - 1)
    arguments["slot_mapping"] = arguments["slot_mapping"][: pick(tokens, tokens // 2)]
    guards = Guards()
    for name, tensor in arguments.items():
        if name in WRITTEN and tensor is not None:
            arguments[name] = guards.around(tensor)
        elif isinstance(tensor, torch.Tensor) and tensor.numel() and pick(True, False):
            is_index = name in ("slot_mapping", "positions")
            arguments[name] = (
                guards.around(tensor[:, None])[:, 0] if is_index else guards.around(tensor)
            )

    run_and_check_fused(arguments)

    guards.assert_intact()


def test_slices_of_packed_projections_and_head_major_tensors(device):
    a = fused_arguments(device, kv_heads=2, has_q_weight=False)
    a["q_nope"], a["q_pe"] = torch.cat([a["q_nope"], a["q_pe"]], -1).split([512, 64], -1)
    a["kv_c"], a["k_pe"] = torch.cat([a["kv_c"], a["k_pe"]], -1).split([512, 64], -1)
    a["q_out"] = a["q_out"].transpose(0, 1).contiguous().transpose(0, 1)
    a["kv_cache"] = a["kv_cache"].transpose(1, 2).contiguous().transpose(1, 2)
    a["cos_cache"], a["sin_cache"] = torch.cat([a["cos_cache"], a["sin_cache"]], -1).chunk(2, -1)
    a["k_weight"] = torch.nn.Parameter(a["k_weight"])
    with torch.no_grad():
        run_and_check_fused(a)


def test_the_spare_part_of_a_16_bit_cache_can_receive_the_rotary_key(device):
    a = fused_arguments(device, cache_dtype=None, has_k_pe_cache=True)
    apart = cloned(a)
    run_and_check_fused(apart)

    fused(**{**a, "k_pe_cache": a["kv_cache"][..., 512:]})

    assert_same_bits(
        a["kv_cache"], torch.cat([apart["kv_cache"][..., :512], apart["k_pe_cache"]], -1)
    )


def test_several_kv_heads_rotate_each_query_once(device):
    a = fused_arguments(device, heads=8, kv_heads=4)
    a["cos_cache"].fill_(0)
    a["sin_cache"].fill_(1)
    first, second = a["q_pe"].clone().chunk(2, -1)
    fused(**a)
    assert torch.equal(a["q_pe"], torch.cat([-second, first], -1))


def write_key(device, key, cache_dtype, **options):
    """The cache entry of one key whose normalised value is exactly `key`."""
    a = fused_arguments(
        device, tokens=1, latent_dim=len(key), cache_dtype=cache_dtype, dtype=key.dtype, **options
    )
    a["kv_c"].fill_(1)
    a["slot_mapping"].fill_(0)
    fused(**{**a, "k_weight": key.to(device), "eps": 0.0})
    return a["kv_cache"][:1, :1]


@pytest.mark.parametrize(
    ("dtype", "scale_bytes"),
    [
        (OCP, [92, 109, 119, 119, 120, 127, 127, 128]),
        (FNUZ, [93, 110, 120, 120, 120, 127, 128, 128]),
    ],
)
def test_a_scale_is_the_least_power_of_two_that_covers_its_group(device, dtype, scale_bytes):
    key = torch.zeros(8, 64, dtype=FP16)
    key[range(8), range(3, 64, 8)] = torch.tensor([0, 1e-3, -1, 1.75, 1.875, 240, -448, 449]).half()
    entry = raw(write_key(device, key.flatten(), dtype)).flatten()
    assert entry[512:520].tolist() == scale_bytes
    assert (entry[520:] == MARKER).all()


@pytest.mark.parametrize("is_nope_first", [True, False])
def test_scales_start_the_spare_part_and_are_padded_to_eight(device, is_nope_first):
    key = torch.ones(448, dtype=BF16)
    entry = raw(write_key(device, key, OCP, is_nope_first=is_nope_first)).flatten().tolist()
    quantized, spare = [0x78] * 448, [119] * 7 + [0] + [MARKER] * 56
    assert entry == (quantized + spare if is_nope_first else spare + quantized)


@pytest.mark.parametrize("dtype", [OCP, FNUZ])
def test_groups_of_zeros_and_of_tiny_values_stay_finite(device, dtype):
    key = torch.tensor([0, 1e-38, 1], dtype=BF16).repeat_interleave(64)
    cache = write_key(device, key, dtype)
    views = aiter_like.split_mla_cache(cache, **USUAL)
    scales = views.ckv_scale.cpu().float()
    assert (scales.isfinite() & (scales > 0)).all()
    values = aiter_like.dequantize_mla_cache(
        cache, torch.zeros(1, dtype=torch.int32, device=device), **USUAL
    )
    assert values.flatten().tolist() == [0] * 128 + [1] * 64


def quantize_queries(device, values, dtype):
    a = fused_arguments(
        device,
        tokens=1,
        heads=len(values) // 512,
        dtype=values.dtype,
        q_dtype=dtype,
        has_q_weight=False,
    )
    a["q_scale"].fill_(1)
    fused(**{**a, "q_nope": values.view(1, -1, 512).to(device)})
    return a["q_out"][..., :512].flatten().cpu()


@pytest.mark.parametrize("fp8", [OCP, FNUZ])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_16_bit_value_rounds_and_saturates_to_fp8(device, dtype, fp8):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    quantized = quantize_queries(device, values, fp8)
    assert torch.equal(quantized.float().isnan(), values.isnan())
    numbers = ~values.isnan()
    assert torch.equal(raw(quantized)[numbers], raw(cast(values.float(), fp8))[numbers])


@pytest.mark.parametrize(
    ("dtype", "bits"), [(OCP, [0x80, 0x38, 0x7E, 0xFE]), (FNUZ, [0x00, 0x40, 0x7F, 0xFF])]
)
def test_the_fp8_format_follows_the_tensor(device, dtype, bits):
    values = torch.tensor([-1e-6, 1, 1e4, -torch.inf], dtype=BF16).repeat(128)
    assert raw(quantize_queries(device, values, dtype))[:4].tolist() == bits


@pytest.mark.parametrize("dtype", [OCP, FNUZ])
def test_every_fp8_value_is_read_back(device, dtype):
    entry = torch.cat([torch.arange(256), torch.full((64,), 127)]).to(torch.uint8)
    cache = entry.view(dtype).view(1, 1, 1, -1)
    slots = torch.zeros(1, dtype=torch.int64, device=device)
    values = aiter_like.dequantize_mla_cache(cache.to(device), slots, **USUAL).flatten().cpu()
    expected = cache.flatten()[:256].to(BF16)
    torch.testing.assert_close(values, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("out_dtype", [BF16, FP16])
@pytest.mark.parametrize("cache_dtype", [None, OCP, FNUZ])
@pytest.mark.parametrize(
    ("latent_dim", "rope_dim", "group_size", "is_nope_first"),
    [(512, 64, 64, True), (448, 32, 32, False), (1024, 128, 128, True)],
)
def test_dequantize_gathers_what_was_written(
    device, cache_dtype, out_dtype, latent_dim, rope_dim, group_size, is_nope_first
):
    layout = {"rope_dim": rope_dim, "group_size": group_size, "is_nope_first": is_nope_first}
    a = fused_arguments(
        device,
        kv_heads=2,
        latent_dim=latent_dim,
        cache_dtype=cache_dtype,
        has_k_pe_cache=True,
        **layout,
    )
    fused(**a)
    slots = torch.cat([a["slot_mapping"].flip(0), -torch.ones_like(a["slot_mapping"][:1])])
    for k_pe_cache in (None, a["k_pe_cache"]):
        options = {"k_pe_cache": k_pe_cache, "dtype": out_dtype, **USUAL, **layout}
        expected = reference.dequantize_mla_cache(a["kv_cache"], slots, **options)
        guards = Guards()
        out = guards.around(marked(expected.shape, out_dtype, device))

        assert aiter_like.dequantize_mla_cache(a["kv_cache"], slots, out=out, **options) is out

        assert_same_bits(out, expected)
        assert_same_bits(aiter_like.dequantize_mla_cache(a["kv_cache"], slots, **options), expected)
        guards.assert_intact()


def test_dequantize_reads_a_concatenated_cache(device):
    cache = torch.randn(3, 4, 576, dtype=FP16, device=device)
    slots = torch.tensor([11, 0, 5], device=device)
    values = aiter_like.dequantize_mla_cache(cache, slots, "concat")
    assert_same_bits(values[:, 0], cache.flatten(0, 1)[slots])


def test_padding_tokens_and_tokens_without_a_slot_are_left_alone(device):
    a = fused_arguments(device, tokens=8, has_k_pe_cache=True)
    a["slot_mapping"] = torch.tensor([5, -1, 6, -1, -1], device=device)
    before = cloned(a)
    run_and_check_fused(a)

    def changed(name):
        return (raw(a[name]) != raw(before[name])).flatten(-2).any(-1).flatten().nonzero().tolist()

    assert changed("kv_cache") == changed("k_pe_cache") == [[5], [6]]
    assert changed("q_out") == changed("q_pe") == changed("k_pe") == [[0], [2]]


@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"heads": 0}, {"kv_heads": 0}])
def test_empty_axes(device, sizes):
    run_and_check_fused(fused_arguments(device, **sizes))


def test_a_token_does_not_depend_on_its_batch(device):
    batch = fused_arguments(device, tokens=37, q_dtype=OCP)
    per_token = ("q_nope", "q_pe", "kv_c", "k_pe", "q_out", "slot_mapping", "positions")
    alone = {k: v[20:21] if k in per_token else v for k, v in cloned(batch).items()}
    fused(**batch)
    fused(**alone)
    for name in ("q_out", "q_pe", "k_pe"):
        assert_same_bits(alone[name], batch[name][20:21])
    entries = [raw(a["kv_cache"]).flatten(0, 1)[alone["slot_mapping"]] for a in (alone, batch)]
    assert_same_bits(*entries)


def test_a_page_stride_of_2_to_the_30_elements(device):
    a = fused_arguments(device, tokens=2, cache_dtype=None)
    span = torch.empty(2**31 + 16 * 576, dtype=BF16, device=device)  # only three pages are touched
    a["kv_cache"] = span.as_strided((3, 16, 1, 576), (2**30, 576, 576, 1)).fill_(7)
    a["slot_mapping"] = torch.tensor([47, 32], device=device)
    run_and_check_fused(a)
    read = aiter_like.dequantize_mla_cache(a["kv_cache"], a["slot_mapping"])
    assert_same_bits(read, a["kv_cache"][2, [15, 0], :, :512])


@pytest.mark.gpu
def test_a_cache_past_4_gib(device):
    small = fused_arguments(device, tokens=64, page_size=64)
    pages = 130_000
    large = {**cloned(small), "kv_cache": marked((pages, 64, 1, 576), OCP, device)}
    large["slot_mapping"] += (pages - 3) * 64
    assert large["kv_cache"].nbytes > 2**32
    run_and_check_fused(small)

    fused(**large)

    assert_same_bits(large["kv_cache"][-3:], small["kv_cache"])
    assert raw(large["kv_cache"][:-3]).min() == MARKER
    read = [
        aiter_like.dequantize_mla_cache(a["kv_cache"], a["slot_mapping"], **USUAL)
        for a in (large, small)
    ]
    assert_same_bits(*read)
