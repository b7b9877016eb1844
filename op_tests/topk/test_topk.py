"""Top-k against a stable sort: the same set, in the same order, with the same bits."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import aiter_like
from aiter_like import top_k
from aiter_like.testing import Guards, assert_same_bits
from aiter_like.testing.topk.cases import run_and_check_top_k as check

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SPECIALS = [torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-40, -1e-40, 1.0, -1.0]

SCORES = {
    "normal": torch.randn,
    "few values": lambda *shape: torch.randint(-2, 3, shape).float(),
    "equal": torch.ones,
    "rising": lambda *shape: torch.randn(shape).sort().values,
    "one bit apart": lambda *shape: 1 + torch.randint(300, shape) * 2.0**-23,
    "special": lambda *shape: torch.tensor(SPECIALS)[torch.randint(len(SPECIALS), shape)],
}


@pytest.mark.quick
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "k"), [(1, 1), (77, 77), (1000, 33), (20_001, 50)])
def test_selects_the_largest(device, dtype, width, k):
    scores = torch.randn(3, width, device=device).to(dtype)
    check(scores, k)
    values, _ = check(scores, k, sorted=True)
    assert_same_bits(values, scores.topk(k).values)


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("tie_break", [1, 2])
@pytest.mark.parametrize(
    ("width", "k"), [(3000, 700), (40_003, 300), (70_000, 3000), (36_000, 5000)]
)
def test_is_exact_however_the_scores_cluster(device, kind, tie_break, width, k):
    check(SCORES[kind](2, width).to(device), k, tie_break=tie_break)


@given(
    width=st.integers(1, 300) | st.integers(16_000, 20_000),
    share=st.floats(0, 1),
    kind=st.sampled_from(list(SCORES)),
    dtype=st.sampled_from(DTYPES),
    margin=st.sampled_from([0, 1, 8]),
    has_lengths=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "sorted": st.booleans(),
            "tie_break": st.integers(0, 2),
            "index_dtype": st.sampled_from([torch.int32, torch.int64]),
        }
    ),
)
def test_any_shape_and_layout(device, width, share, kind, dtype, margin, has_lengths, options):
    scores = Guards().around(SCORES[kind](2, width).to(device, dtype), [1, margin])
    lengths = torch.randint(-1, width + 1, (2,), device=device) if has_lengths else None
    check(scores, round(share * min(width, 600)), lengths=lengths, **options)


@pytest.mark.parametrize(("k", "tie_break"), [(4096, 1), (4097, 2), (17_000, 1)])
def test_sorts_more_than_a_tile(device, k, tie_break):
    scores = torch.randn(2, 17_000, device=device).bfloat16()
    lengths = torch.tensor([17_000, 3000], device=device)
    check(scores, k, sorted=True, tie_break=tie_break, lengths=lengths)


def test_the_longest_rows(device, on_gpu):
    scores = torch.randn(2 if on_gpu else 1, 1 << (21 if on_gpu else 19), device=device)
    for k in (1, 2048, 100_000, 1 << 21) if on_gpu else (1, 2048):
        check(scores, k, sorted=True)


@pytest.mark.gpu
def test_rows_past_4_gib(device):
    scores = torch.randn(9000, 131_072, device=device)
    assert torch.equal(top_k(scores, 8, sorted=True)[0], scores.topk(8).values)


def test_scores_that_share_their_leading_bits(device):
    scores = 1 + torch.arange(32_768, device=device)[None] * 2.0**-23
    assert top_k(scores, 2048)[1].tolist() == [list(range(30_720, 32_768))]


def test_a_few_ones_among_zeros(device):
    scores = torch.zeros(1, 8320, device=device)
    scores[0, torch.randperm(8320)[:100]] = 1
    values, indices = check(scores, 2048)
    assert (values.sum(), len(indices.unique())) == (100, 2048)


def test_a_row_that_is_nearly_all_nan(device):
    scores = torch.full((1, 4096), torch.nan, device=device)
    scores[0, ::410] = 1
    values, indices = check(scores, 512)
    assert values.isnan().all()
    assert len(indices.unique()) == 512


@pytest.mark.quick
def test_lengths_hide_the_rest_of_the_row(device):
    scores = torch.full((2, 131_072), 99.0, device=device)
    scores[:, :5] = torch.tensor([5, 1, 4, 2, 3])
    values, indices = top_k(scores, 4, lengths=torch.tensor([5, 2], device=device))
    assert indices.tolist() == [[0, 2, 3, 4], [0, 1, -1, -1]]
    assert values[1].tolist() == [5, 1, -torch.inf, -torch.inf]
    check(scores[:, :3], 8, sorted=True, lengths=torch.tensor([3, 0], device=device))


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(("page_size", "dtype"), [(1, torch.int64), (48, torch.int32)])
def test_a_page_table_turns_positions_into_slots(device, is_sorted, page_size, dtype):
    pages = 20_000 // page_size + 1
    table = torch.randperm(3 * pages, device=device).view(pages, 3).to(dtype).T
    table[0, ::3] = -1
    check(
        torch.randn(3, 20_000, device=device),
        64,
        sorted=is_sorted,
        lengths=torch.tensor([20_000, 17_001, 9], dtype=dtype, device=device),
        page_table=table,
        page_size=page_size,
        index_dtype=dtype,
    )


def test_equal_scores_give_the_same_indices_on_every_run(device, on_gpu):
    scores = torch.ones(1, 8192, device=device)
    for _ in range(100 if on_gpu else 3):
        assert top_k(scores, 2048, deterministic=True)[1].tolist() == [list(range(2048))]


@pytest.mark.parametrize(("shape", "k"), [((0, 20_000), 5), ((3, 9), 0), ((3, 0), 0)])
def test_nothing_to_select(device, shape, k):
    values, indices = top_k(torch.ones(shape, device=device), k, sorted=True)
    assert values.shape == indices.shape == (shape[0], k)


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


REFUSALS = [
    ({"input": [[1.0]]}, TypeError, "input must be a tensor, got list"),
    ({"input": torch.ones(9)}, ValueError, r"input must have shape \[rows, width\], got \[9\]"),
    ({"input": integers(2, 9)}, TypeError, "input must have dtype .* got int32"),
    ({"input": torch.ones(9, 2).T}, ValueError, "input must have stride 1 on its last axis"),
    ({"k": 10}, ValueError, "k must be from 0 to 9, got 10"),
    ({"k": -1}, ValueError, "k must be from 0 to 9, got -1"),
    ({"k": 2.0}, TypeError, "k must be an int, got float"),
    ({"tie_break": 3}, ValueError, "tie_break must be 0, 1 or 2, got 3"),
    ({"index_dtype": torch.int16}, TypeError, "index_dtype must be int32 or int64"),
    ({"lengths": integers(3)}, ValueError, r"lengths must have shape \[rows=2\], got \[3\]"),
    ({"lengths": torch.ones(2)}, TypeError, "lengths must have dtype int32 or int64"),
    ({"page_table": integers(1, 9)}, ValueError, r"page_table must have shape \[rows=2, max_p"),
    ({"page_table": integers(2, 9), "page_size": 0}, ValueError, "page_size must be at least 1"),
    ({"page_size": 16}, ValueError, "page_size needs a page_table"),
]


@pytest.mark.parametrize(("change", "error", "message"), REFUSALS)
def test_bad_arguments_are_refused(device, change, error, message):
    arguments = {"input": torch.ones(2, 9), "k": 3, **change}
    with pytest.raises(error, match=f"top_k: {message}"):
        top_k(**{k: v.to(device) if torch.is_tensor(v) else v for k, v in arguments.items()})


def test_a_row_past_the_limit_is_refused(device):
    with pytest.raises(ValueError, match="rows of at most 16777216 entries, got 16777217"):
        top_k(torch.empty(0, (1 << 24) + 1, device=device), 1)


@pytest.mark.parametrize(
    ("name", "entries", "expected", "message"),
    [
        ("lengths", [9], [2, 3], "holds a length past the row"),
        ("page_table", [[7, 8, 9]], [9, -1], "has no entry for a selected position"),
        ("page_table", [[0, 0, 5, 1 << 31]], [5, -1], "holds a page whose slots overflow"),
    ],
)
def test_a_bad_index_is_reported_later(device, name, entries, expected, message):
    scores = torch.arange(4.0, device=device)[None]
    bad = {name: torch.tensor(entries, device=device)}
    _, indices = top_k(scores, 2, index_dtype=torch.int32, **bad)
    with pytest.raises(IndexError, match=f"top_k: {name} {message}"):
        aiter_like.synchronize()
    assert indices.tolist() == [expected]


def test_torch_compile_traces_it(device, compile_backend):
    def step(scores, lengths):
        return top_k(scores * 2, 40, sorted=True, lengths=lengths)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend=compile_backend)
    for rows, width in ((2, 300), (3, 17_000)):
        inputs = torch.randn(rows, width, device=device), torch.randint(width, (rows,)).to(device)
        for traced, eager in zip(compiled(*inputs), step(*inputs), strict=True):
            assert_same_bits(traced, eager)


@pytest.mark.gpu
def test_a_graph_replays_on_new_scores_and_lengths(device):
    scores, lengths = torch.randn(2, 131_072, device=device), torch.tensor([9, 9], device=device)
    top_k(scores, 2048, lengths=lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _, indices = top_k(scores, 2048, lengths=lengths)
    for length in (131_072, 100, 50_001):
        scores.normal_()
        lengths.fill_(length)
        graph.replay()
        assert_same_bits(indices, check(scores, 2048, lengths=lengths)[1])


@pytest.mark.gpu
def test_scratch_is_smaller_than_the_input(device):
    scores = torch.randn(64, 131_072, device=device).bfloat16()
    torch.cuda.reset_peak_memory_stats()
    results = top_k(scores, 131_072, sorted=True)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= scores.nbytes
    assert results[0].shape == scores.shape


def test_every_call_finishes_while_another_stream_is_busy(device, on_gpu):
    scores = torch.randn(4, 151_936, device=device)
    _, expected = check(scores, 50)
    other = torch.cuda.Stream() if on_gpu else None
    load = torch.randn(4096 if on_gpu else 1, 4096, device=device).bfloat16()
    for _ in range(500 if on_gpu else 1):
        with torch.cuda.stream(other):
            for _ in range(8):
                load @ load.T
        runs = torch.stack([top_k(scores, 50)[1] for _ in range(100 if on_gpu else 2)])
        assert (runs == expected).all()


@pytest.mark.quick
@pytest.mark.parametrize("sorted", [False, True])
@pytest.mark.parametrize(("width", "k", "dtype"), [(300, 40, DTYPES[1]), (20_001, 50, DTYPES[0])])
def test_a_window_of_each_row_and_its_translations(device, width, k, dtype, sorted):
    scores = torch.randn(4, width, device=device).to(dtype)
    starts, ends, rows = torch.tensor(
        [[0, 7, 64, width], [width, width - 9, 90, width], [1, 1, 0, 0]], device=device
    )
    shifted = torch.stack(
        [row.roll(-int(start)) for row, start in zip(scores, starts, strict=True)]
    )
    values, positions = check(shifted, k, sorted=sorted, lengths=ends - starts)

    found = top_k(scores, k, sorted, starts=starts, ends=ends, offsets=rows * 1000)
    assert_same_bits(found[0], values)
    assert_same_bits(found[1], (positions + rows[:, None] * 1000).where(positions >= 0, -1))

    table, guards = torch.randperm(2 * width, device=device).view(2, width), Guards()
    slots, bare = (guards.around(torch.empty_like(positions).int()) for _ in range(2))
    found = top_k(
        scores, k, sorted, starts=starts.int(), lengths=ends - starts, page_table=table,
        page_size=4, page_table_rows=rows, page_table_starts=starts // 4, out=(None, slots),
        out_positions=bare,
    )  # fmt: skip
    assert found[0] is None
    assert found[1] is slots
    pages = table[rows].gather(1, starts[:, None] // 4 + positions.clamp(min=0) // 4)
    assert_same_bits(slots, (pages * 4 + positions % 4).where(positions >= 0, -1).int())
    assert_same_bits(bare, positions.int())
    guards.assert_intact()


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("starts", -1, [-1, -1]),
        ("starts", 2**32, [-1, -1]),
        ("ends", 2**32, [2, 3]),
        ("offsets", 2**31 - 3, [2**31 - 1, -1]),
        ("page_table_rows", 1, [-1, -1]),
    ],
)
def test_a_bad_window_or_translation_is_a_fault(device, name, value, expected):
    options = {name: torch.tensor([value], device=device), "index_dtype": torch.int32}
    if name == "page_table_rows":
        options["page_table"] = torch.arange(4, device=device)[None]
    _, indices = top_k(torch.arange(4.0, device=device)[None], 2, **options)
    with pytest.raises(IndexError, match=f"^top_k: {name} holds"):
        aiter_like.synchronize()
    assert indices.tolist() == [expected]
