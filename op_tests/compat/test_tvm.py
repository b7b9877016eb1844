"""`compat.tvm` through the FFI, with NumPy arrays on the CPU and CuPy arrays on a GPU."""

import math

import numpy as np
import pytest
import torch
import tvm_ffi

import aiter_like.compat.tvm  # noqa: F401
from aiter_like import AttentionRope
from aiter_like.testing import relative_error
from aiter_like.testing.attention import reference as attention
from aiter_like.testing.rope import reference as rope
from aiter_like.testing.sampling import reference as sampling

PAGED, DECODE, RAGGED = (
    f"attention_kernel_{name}_kv_cache"
    for name in ("prefill_with_paged", "decode_with_paged", "prefill_with_ragged")
)
HEADS, KV_HEADS, D, PAGE_SIZE = 6, 2, 64, 4
SLOPES = torch.tensor([2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3])
ROPE_SCALE, ROPE_THETA, FACTOR = 2.0, 500.0, 1.5
every_mode = pytest.mark.parametrize("mode", [0, 1, 2])


@pytest.fixture
def xp(on_gpu):
    return pytest.importorskip("cupy") if on_gpu else np


@pytest.fixture
def call(xp):
    """Calls a function on copies of CPU tensors as foreign arrays, then copies those back."""

    def run(name, **arguments):
        tensors = {key: x for key, x in arguments.items() if isinstance(x, torch.Tensor)}
        arrays = {key: xp.array(x.numpy()) for key, x in tensors.items()}
        tvm_ffi.get_global_func(f"flashinfer.{name}")(*(arguments | arrays).values())
        for key, array in arrays.items():
            tensors[key].copy_(torch.from_dlpack(array))

    return run


def half(*shape):
    return torch.randn(shape, dtype=torch.float16)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def results_and_settings(tokens, mode, **causal):
    return {
        "output": half(tokens, HEADS, D),
        "lse": torch.zeros(tokens, HEADS),
        **causal,
        "mode": mode,
        "rope_scale": ROPE_SCALE,
        "rope_theta": ROPE_THETA,
        "factor": FACTOR,
    }


def options(mode, *positions, factor=FACTOR):
    return {
        "sm_scale": factor / math.sqrt(D),
        "rope": AttentionRope(ROPE_THETA, ROPE_SCALE, *positions) if mode == 1 else None,
        "alibi_slopes": SLOPES if mode == 2 else None,
    }


def assert_attended(a, expected, leads):
    """ALiBi counts a query's position from its request's first query, `leads` keys after ours."""
    out, lse = expected
    if a["mode"] == 2:
        lse = lse + torch.tensor(leads)[:, None] * SLOPES
    assert relative_error(a["output"], out) < 2e-3
    torch.testing.assert_close(a["lse"], lse.float() / math.log(2), atol=1e-2, rtol=0)


def paged_arguments(mode, qo_indptr=None, **causal):
    """Requests of 9, 0 and 4 keys."""
    tokens = 3 if qo_indptr is None else int(qo_indptr[-1])
    return {
        "handler_id": 7,
        "q_data": half(tokens, HEADS, D),
        **({} if qo_indptr is None else {"qo_indptr": qo_indptr}),
        "pages": half(6, 2, KV_HEADS, PAGE_SIZE, D),
        "page_table_indptr": ints(0, 3, 3, 4),
        "page_table_values": ints(4, 0, 5, 2),
        "last_page_len": ints(1, 1, 4),
        "k_rope_pos_offset": ints(3, 0, 100),
        "q_offset": torch.randint(200, (tokens,), dtype=torch.int32),
        **results_and_settings(tokens, mode, **causal),
    }


@every_mode
@pytest.mark.parametrize("causal", [None, 0, 1])
def test_paged_decode_and_prefill(call, mode, causal):
    workspaces = {name: torch.zeros(16, dtype=torch.uint8) for name in ("floats", "ints")}
    sizes = {"heads": HEADS, "kv_heads": KV_HEADS, "head_dim": D, "page_size": PAGE_SIZE}
    if causal is None:
        name, a = DECODE, paged_arguments(mode)
        plan = {"indptr": a["page_table_indptr"], "last": a["last_page_len"], **sizes, "mode": mode}
    else:
        name, a = PAGED, paged_arguments(mode, ints(0, 5, 6, 8), causal=causal)
        plan = {"qo": a["qo_indptr"], "kv": a["page_table_indptr"], "batch_size": 3, **sizes}

    call(f"{name}_begin_forward", handler_idx=7, **workspaces, **plan, copy_stream=None)
    call(name, **a)

    expected = attention.paged_attention(
        a["q_data"], *a["pages"].transpose(2, 3).unbind(1), a["page_table_values"], ints(9, 0, 4),
        qo_indptr=a.get("qo_indptr"), kv_indptr=a["page_table_indptr"], causal=bool(causal),
        **options(mode, a["q_offset"], a["k_rope_pos_offset"]),
    )  # fmt: skip
    assert_attended(a, expected, [8, -1, 3] if causal is None else [4] * 5 + [-1, 2, 2])


@every_mode
def test_ragged_prefill(call, mode):
    q, k, v = half(7, HEADS, D), half(30, KV_HEADS, D), half(30, KV_HEADS, D)
    qo, kv, at, offsets = ints(0, 5, 7), ints(0, 9, 30), ints(*range(40, 47)), ints(2, 30)
    a = {"q": q, "qo": qo, "k": k, "v": v, "kv": kv, "at": at, "offsets": offsets}
    a |= results_and_settings(7, mode, causal=1)
    sizes = {"batch_size": 2, "heads": HEADS, "kv_heads": KV_HEADS, "head_dim": D}
    call(f"{RAGGED}_begin_forward", floats=None, ints=None, qo=qo, kv=kv, **sizes, stream=None)
    call(RAGGED, **a)
    expected = attention.ragged_attention(q, k, v, qo, kv, **options(mode, at, offsets))
    assert_attended(a, expected, [4] * 5 + [19] * 2)


@every_mode
@pytest.mark.parametrize("kv_layout", [0, 1])
def test_single_prefill_and_decode(call, mode, kv_layout):
    q, k, v = half(5, HEADS, D), half(11, KV_HEADS, D), half(11, KV_HEADS, D)
    stored = {"k": k.transpose(0, kv_layout), "v": v.transpose(0, kv_layout), "tmp": torch.zeros(4)}
    layout, turns = {"layout": kv_layout, "mode": mode}, {"scale": ROPE_SCALE, "theta": ROPE_THETA}
    rows, last = half(5, HEADS * D), half(HEADS * D)

    call("single_prefill", q=q, **stored, causal=True, **layout, fp16=False, **turns, o=rows)
    call("single_decode", q=q[-1], **stored, **layout, **turns, o=last)

    indptrs = ints(0, 5), ints(0, 11)
    expected, _ = attention.ragged_attention(q, k, v, *indptrs, **options(mode, factor=1))
    assert relative_error(rows, expected.flatten(1)) < 2e-3
    assert relative_error(last, expected[-1].flatten()) < 2e-3


def test_merging_is_in_base_2(call):
    v_a, v_b, v = (torch.full((2, 1, 8), value, dtype=torch.float16) for value in (10, 20, 0))
    s_a, s_b = torch.tensor([[[1.0], [-math.inf]], [[3.0], [-math.inf]]])
    s = torch.zeros(2, 1)
    call("merge_state", v_a=v_a, s_a=s_a, v_b=v_b, s_b=s_b, v=v, s=s)
    call("merge_state_in_place", v=v_a, s=s_a, v_other=v_b, s_other=s_b)
    for values, sums in ((v, s), (v_a, s_a)):
        assert values[:, 0].tolist() == [[18] * 8, [0] * 8]
        torch.testing.assert_close(sums[:, 0], torch.tensor([math.log2(10), -math.inf]))


def rotary_arguments():
    tensors = {"q": half(5, HEADS, D), "k": half(5, KV_HEADS, D)}
    tensors |= {"indptr": ints(0, 2, 5), "offsets": ints(7, 100)}
    sizes = {"batch_size": 2, "heads": HEADS, "kv_heads": KV_HEADS, "head_dim": D}
    return tensors | sizes | {"rope_scale": ROPE_SCALE, "rope_theta": ROPE_THETA}


def test_rotating_in_place(call):
    a = rotary_arguments()
    table = rope.computed_table(ints(7, 8, 100, 101, 102), D, ROPE_SCALE, ROPE_THETA)
    expected = {name: rope.rotate_first(a[name], table, True) for name in "qk"}
    call("batch_qk_apply_rotary_in_place", **a)
    for name in "qk":
        assert relative_error(a[name], expected[name]) < 1e-3


def test_sampling_with_the_callers_uniforms(call):
    probs, rows = torch.randn(3, 50).softmax(1), ints(2, 0, 0, 1, 2)
    uniforms, top_p, ids = torch.rand(8, 5), torch.tensor([0.1, 0.5, 0.9]), ints(*[-1] * 5)
    call("sampling.parallel_sampling_from_prob", probs=probs, u=uniforms[0], rows=rows, ids=ids)
    assert ids.tolist() == sampling.sampling_from_uniforms(probs[rows], uniforms[0]).tolist()
    call(
        "sampling.parallel_top_p_sampling_from_prob",
        probs=probs,
        u=uniforms,
        rows=rows,
        top_p=top_p,
        ids=ids,
    )
    assert (
        ids.tolist() == sampling.sampling_from_uniforms(probs[rows], uniforms, top_p[rows]).tolist()
    )


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        (
            "q_data",
            torch.Tensor.float,
            TypeError,
            "q_data must have dtype float16 or bfloat16, got float32",
        ),
        ("output", torch.Tensor.float, TypeError, "output must have dtype float16, got float32"),
        (
            "lse",
            lambda x: x[:2],
            ValueError,
            r"lse must have shape \[batch_size=3, num_qo_heads=6\], got \[2, 6\]",
        ),
        (
            "pages",
            lambda x: x[:, :1],
            ValueError,
            r"pages must have shape \[pages, 2, num_kv_heads",
        ),
        (
            "page_table_indptr",
            lambda x: x[1:],
            ValueError,
            r"page_table_indptr .*\[batch_size\+1=4\]",
        ),
        ("last_page_len", lambda x: 3, TypeError, "last_page_len must be a tensor, got int"),
        ("handler_id", lambda x: 8, ValueError, "handler_id must be 0 to 7, got 8"),
        ("mode", lambda x: 3, ValueError, "pos_encoding_mode must be 0 to 2, got 3"),
    ],
)
def test_a_bad_argument_is_refused_by_name(call, name, spoil, error, message):
    a = paged_arguments(0)
    with pytest.raises(error, match=f"flashinfer.{DECODE}: {message}"):
        call(DECODE, **a | {name: spoil(a[name])})


def test_sizes_given_as_numbers_are_held_to_the_tensors(call):
    with pytest.raises(ValueError, match=r"k must have shape \[tokens=5, num_kv_heads=3, "):
        call("batch_qk_apply_rotary_in_place", **rotary_arguments() | {"kv_heads": 3})
    with pytest.raises(TypeError, match="merge_state: takes 6 arguments, got 1"):
        call("merge_state", v_a=half(1, 1, 8))


def test_an_lse_that_overlaps_its_output_is_refused():
    v, s = np.zeros((2, 1, 64), "float16"), np.zeros((2, 1), "float32")
    out, indptr, zeros = v.copy(), np.array([0, 2], "int32"), np.zeros(2, "int32")
    lse = out.view("float32")[..., 0]
    for name, arguments in {
        "merge_state": (v, s, v, s, out, lse),
        "merge_state_in_place": (out, lse, v, s),
        RAGGED: (v, indptr, v, v, indptr, zeros, zeros[:1], out, lse, 0, 0, 1.0, 1e4, 1.0),
    }.items():
        with pytest.raises(ValueError, match="lse must not overlap out"):
            tvm_ffi.get_global_func(f"flashinfer.{name}")(*arguments)


def test_a_reversed_view_is_refused():
    v, s = np.zeros((2, 1, 8), "float16"), np.zeros((2, 1), "float32")
    with pytest.raises(ValueError, match=r"v_other must have no negative stride, got \[-8, "):
        tvm_ffi.get_global_func("flashinfer.merge_state_in_place")(v, s, v[::-1], s)


@pytest.mark.gpu
def test_mixed_devices_are_refused(xp):
    v, s = xp.zeros((1, 1, 8), "float16"), xp.zeros((1, 1), "float32")
    with pytest.raises(ValueError, match="s_other must be on cuda:0 like v, got cpu"):
        tvm_ffi.get_global_func("flashinfer.merge_state_in_place")(v, s, v, s.get())


@pytest.mark.gpu
def test_work_goes_to_the_ffis_stream(xp):
    """Only work on the capturing stream joins a graph; any other would run at once."""
    q, k = xp.ones((2, 1, 1, 64), "float16")
    arrays = map(tvm_ffi.from_dlpack, (q, k, xp.array([0, 1], "int32"), xp.array([5], "int32")))
    arguments = (*arrays, 1, 1, 1, 64, 1.0, 1e4)
    rotate = tvm_ffi.get_global_func("flashinfer.batch_qk_apply_rotary_in_place")
    rotate(*arguments)
    once, stream = q.get(), xp.cuda.Stream(non_blocking=True)
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), stream.ptr):
        stream.begin_capture()
        rotate(*arguments)
        graph = stream.end_capture()
    assert (q.get() == once).all()
    graph.launch(stream)
    stream.synchronize()
    assert (q.get() != once).any()
