"""The samplers and the row rewrites, against the exact filtered distributions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import aiter_like
from aiter_like.testing import Guards, assert_same_bits
from aiter_like.testing.sampling import reference
from aiter_like.testing.sampling.cases import assert_drawn_from, random_logits

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
JOINT = {"filter_apply_order": "joint"}
SAMPLERS = [
    ("sampling_from_probs", {}),
    ("sampling_from_logits", {}),
    ("top_p_sampling_from_probs", {"top_p": 0.6}),
    ("top_k_sampling_from_probs", {"top_k": 9}),
    ("min_p_sampling_from_probs", {"min_p": 0.1}),
    ("top_k_top_p_sampling_from_probs", {"top_k": 20, "top_p": 0.7}),
    ("top_k_top_p_sampling_from_probs", {"top_k": 20, "top_p": 0.7, **JOINT}),
    ("top_k_top_p_sampling_from_logits", {"top_k": 20, "top_p": 0.7}),
    ("top_k_top_p_sampling_from_logits", {"top_k": 200, "top_p": 0.3, **JOINT}),
]
each_sampler = pytest.mark.parametrize(("op", "filters"), SAMPLERS)


@pytest.fixture
def draws(on_gpu):
    return 50_000 if on_gpu else 1200


def scores_for(op, logits):
    return logits if op.endswith("logits") else logits.softmax(-1)


def probs_of(op, scores):
    return reference.softmax(scores) if op.endswith("logits") else scores


def repeated_rows(rows, each, device):
    return torch.arange(rows, device=device).repeat_interleave(each)


def draw_and_check(op, scores, each, **filters):
    indices = repeated_rows(len(scores), each, scores.device)
    tokens = getattr(aiter_like, op)(scores, indices=indices, **filters)
    assert_drawn_from(tokens, reference.distribution(probs_of(op, scores), **filters))
    return tokens.view(len(scores), each)


@each_sampler
def test_draws_follow_the_filtered_distribution(device, draws, op, filters):
    draw_and_check(op, scores_for(op, random_logits(1, 500, device) / 2), draws, **filters)


@each_sampler
def test_draws_from_a_large_vocabulary(device, on_gpu, op, filters):
    rows, vocabulary, each = (8, 129_280, 4000) if on_gpu else (2, 6001, 30)
    draw_and_check(op, scores_for(op, random_logits(rows, vocabulary, device)), each, **filters)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("op", "filters"), [SAMPLERS[2], SAMPLERS[7]])
def test_every_dtype_at_any_alignment(device, dtype, op, filters):
    scores = scores_for(op, random_logits(3, 5003, device)).to(dtype)
    draw_and_check(op, Guards().around(scores, [1, 3]), 4, **filters)


@pytest.mark.parametrize(("op", "filters"), [SAMPLERS[2], SAMPLERS[7]])
def test_a_vocabulary_that_needs_wider_groups(device, on_gpu, op, filters):
    logits = random_logits(1, 1 << 21 if on_gpu else 270_001, device)
    draw_and_check(op, scores_for(op, logits), 2000 if on_gpu else 12, **filters)


@pytest.mark.parametrize(
    ("bias", "message"),
    [
        (lambda p: p**0.6, "biased"),
        (lambda p: p * torch.linspace(1, 4, len(p)).to(p), "biased"),
        (lambda p: reference.distribution(p[None], top_p=0.8)[0], "biased by.* probability"),
        (lambda p: p + 1e-4, "should have been filtered out"),
    ],
)
def test_the_statistical_test_fails_a_biased_sampler(device, draws, bias, message):
    exact = reference.distribution(torch.randn(1, 500, device=device).softmax(-1), top_p=0.9)
    indices = repeated_rows(1, draws, device)
    tokens = aiter_like.sampling_from_probs(bias(exact[0])[None].float(), indices)
    with pytest.raises(AssertionError, match=message):
        assert_drawn_from(tokens, exact)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("op", "filters", "kept"),
    [
        ("top_k_sampling_from_probs", {"top_k": 2}, {0, 2, 4}),
        ("top_k_sampling_from_probs", {"top_k": -1}, {0, 1, 2, 3, 4}),
        ("top_p_sampling_from_probs", {"top_p": 0.375}, {2}),
        ("top_p_sampling_from_probs", {"top_p": 0.376}, {0, 2, 4}),
        ("top_p_sampling_from_probs", {"top_p": 0.0}, {2}),
        ("min_p_sampling_from_probs", {"min_p": 0.5}, {0, 2, 4}),
        ("min_p_sampling_from_probs", {"min_p": 1.0}, {2}),
        ("top_k_top_p_sampling_from_probs", {"top_k": 3, "top_p": 0.45}, {2}),
        ("top_k_top_p_sampling_from_probs", {"top_k": 3, "top_p": 0.45, **JOINT}, {0, 2, 4}),
    ],
)
def test_boundaries_are_exact_and_keep_their_ties(device, op, filters, kept):
    probs = torch.tensor([[3, 2, 6, 2, 3, 0]], device=device) / 16
    assert set(draw_and_check(op, probs, 60, **filters)[0].tolist()) == kept


@pytest.mark.parametrize("top_k", [5, 20])
def test_top_k_of_a_masked_row_whose_tokens_lie_together(device, top_k):
    logits = torch.full((1, 6000), -torch.inf, device=device)
    logits[0, 1000:1030] = torch.randperm(30) / 8
    masked = aiter_like.top_k_mask_logits(logits, top_k)
    assert_same_bits(masked, reference.top_k_mask_logits(logits, top_k))
    draw_and_check("top_k_sampling_from_probs", logits.softmax(-1), 60, top_k=top_k)


def test_settings_are_read_by_source_row(device):
    probs = torch.randn(3, 300, device=device).softmax(-1)
    top_k = torch.tensor([1, 5, 0], dtype=torch.int32, device=device)
    shares = torch.tensor([0.9, 1.0, 0.1], device=device)
    draw_and_check("top_k_top_p_sampling_from_probs", probs, 40, top_k=top_k, top_p=shares)
    draw_and_check("min_p_sampling_from_probs", probs, 40, min_p=shares.bfloat16())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_indices_choose_the_rows(device, dtype):
    logits = torch.tensor([[0.0, 80], [80, 0]], device=device)
    indices = torch.tensor([0, 0, 1, 1], dtype=dtype, device=device)
    assert_same_bits(aiter_like.sampling_from_logits(logits, indices), 1 - indices)


@each_sampler
@pytest.mark.parametrize("vocabulary", [200, 4500])
def test_a_row_without_mass_gives_token_0(device, op, filters, vocabulary):
    good = scores_for(op, random_logits(5, vocabulary, device))
    scores = good.clone()
    scores[1], scores[3] = torch.nan, -torch.inf if op.endswith("logits") else 0
    sample = getattr(aiter_like, op)
    expected = sample(good, **filters, seed=3)
    expected[1::2] = 0
    assert_same_bits(sample(scores, **filters, seed=3), expected)
    if op.endswith("probs"):
        valid = sample(scores, **filters, return_valid=True)[1]
        assert valid.tolist() == [True, False, True, False, True]


@each_sampler
def test_nan_is_never_drawn_and_infinity_always(device, op, filters):
    scores = scores_for(op, torch.zeros(2, 300, device=device))
    scores[:, 1::2] = torch.nan
    scores[1, [4, 298]] = torch.inf
    tokens = getattr(aiter_like, op)(scores, indices=repeated_rows(2, 20, device), **filters)
    assert (tokens % 2 == 0).all()
    assert len(tokens[:20].unique()) > 10
    assert set(tokens[20:].tolist()) == {4, 298}


def test_all_mass_on_one_token(device):
    probs = torch.zeros(4, 32_000, device=device)
    probs[:, 1] = 1
    assert aiter_like.top_k_top_p_sampling_from_probs(probs, 1 << 30, 1.0).tolist() == [1] * 4


# ---- Randomness.


def test_the_generator_advances_and_repeats(device):
    probs = torch.full((8, 1000), 1e-3, device=device)
    generator = torch.Generator(device).manual_seed(5)
    first, second = (aiter_like.sampling_from_probs(probs, generator=generator) for _ in range(2))
    assert len(torch.cat([first, second]).unique()) > 12
    torch.manual_seed(5)
    assert_same_bits(aiter_like.sampling_from_probs(probs), first)


def test_the_stream_is_philox(device):
    """With a zero key and counter its first words are 6627e8d5 and e169c58d (Random123's known
    answers). The first picks one of 2048 equal groups, and the second one of its 128 tokens."""
    token = aiter_like.sampling_from_probs(torch.ones(1, 1 << 18, device=device), seed=0)
    assert divmod(token.item(), 128) == (0x6627E8D5 >> 21, 0xE169C58D >> 25)


def test_seed_and_offset_may_be_numbers_or_tensors(device):
    def sample(seed, offset):
        probs = torch.full((6, 1000), 1e-3, device=device)
        return aiter_like.sampling_from_probs(probs, seed=seed, offset=offset).tolist()

    big = (1 << 63) + 5
    tensors = [torch.tensor([x], dtype=torch.uint64, device=device) for x in (big, 7)]
    assert sample(*tensors) == sample(big, 7)
    assert sample(big, 7) not in (sample(5, 7), sample(big, 8), sample(big, 7 + (1 << 32)))


@pytest.mark.parametrize(("op", "filters"), [SAMPLERS[2], SAMPLERS[7]])
def test_a_seeded_request_does_not_depend_on_the_batch(device, op, filters):
    scores = scores_for(op, torch.randn(7, 5000, device=device))
    seeds, offsets = torch.randint(1 << 62, (2, 7), device=device)

    def sample(rows):
        return getattr(aiter_like, op)(
            scores[rows], **filters, seed=seeds[rows], offset=offsets[rows]
        )

    tokens = sample(list(range(7)))
    for rows in ([6, 2, 2, 0], [3]):
        assert_same_bits(sample(rows), tokens[rows])


@pytest.mark.gpu
@each_sampler
def test_one_seed_gives_the_same_tokens_on_every_run(device, op, filters):
    scores = scores_for(op, random_logits(300, 50_257, device))
    runs = torch.stack([getattr(aiter_like, op)(scores, **filters, seed=1) for _ in range(20)])
    assert (runs == runs[0]).all()


# ---- The caller's uniforms. Sums of these probabilities are exact, so the tokens must be equal.


@pytest.mark.quick
@pytest.mark.parametrize("vocabulary", [5, 4500])
@pytest.mark.parametrize("rounds", [None, 1, 2, 16])
def test_explicit_uniforms_give_the_specified_tokens(device, vocabulary, rounds):
    counts = torch.multinomial(torch.rand(3, vocabulary) ** 8, 4096, replacement=True)
    probs = torch.stack([row.bincount(minlength=vocabulary) for row in counts]).to(device) / 4096
    indices = torch.randint(3, (12,), dtype=torch.int32, device=device)
    uniforms = torch.randint(256, (12, rounds or 1), device=device).T / 256
    if rounds is None:
        tokens = aiter_like.sampling_from_uniforms(probs, uniforms[0], indices)
        expected = reference.sampling_from_uniforms(probs[indices], uniforms[0])
    else:
        top_p, tokens = torch.tensor([0.05, 0.5, 0.9], device=device), torch.empty_like(indices)
        aiter_like.sampling_from_uniforms(probs, uniforms, indices, top_p=top_p, out=tokens)
        expected = reference.sampling_from_uniforms(probs[indices], uniforms, top_p[indices])
    assert_same_bits(tokens, expected.int())


@pytest.mark.parametrize("total", [0.5, 1, 3, 2.0**-147])
def test_a_uniform_is_a_share_of_the_rows_own_sum(device, total):
    probs = torch.tensor([[0, total / 4, 3 * total / 4, 0]], device=device).expand(5, 4)
    uniforms = torch.tensor([0, 0.249, 0.25, 0.999, 1], device=device)
    assert aiter_like.sampling_from_uniforms(probs, uniforms).tolist() == [1, 1, 2, 2, 2]


@pytest.mark.parametrize("vocabulary", [300, 5000])
@pytest.mark.parametrize("top_p", [None, 0.9])
def test_a_row_that_sums_to_just_under_1_never_gives_an_impossible_token(device, vocabulary, top_p):
    probs = torch.zeros(1, vocabulary, dtype=torch.bfloat16, device=device)
    probs[0, [3, 130, 260]] = 85 / 256
    uniforms = torch.full((2, 1) if top_p else (1,), 0.999, device=device)
    assert aiter_like.sampling_from_uniforms(probs, uniforms, top_p=top_p).tolist() == [260]


@pytest.mark.parametrize("vocabulary", [300, 5000])
@pytest.mark.parametrize("unit", [2.0**-149, 2.0**-135, 2.0**120])
def test_probabilities_of_any_size_act_as_their_ratios(device, vocabulary, unit):
    counts = torch.zeros(1, vocabulary, dtype=torch.float64)
    counts[0, [3, 4, 130, 260]] = torch.tensor([1, 16, 8, 2.0], dtype=torch.float64)
    plain, probs = counts.float().to(device), (counts * unit).float().to(device)
    assert_probs_close(
        aiter_like.top_k_renorm_probs(probs, 3), reference.distribution(plain, top_k=3)
    )
    assert_probs_close(
        aiter_like.top_p_renorm_probs(probs, 0.7), reference.distribution(plain, top_p=0.7)
    )
    rows = torch.zeros(12, dtype=torch.int32, device=device)
    assert_same_bits(
        *(aiter_like.top_p_sampling_from_probs(p, 0.9, rows, seed=1) for p in (probs, plain))
    )


# ---- Rewriting rows.


def assert_probs_close(actual, expected):
    rtol = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}[actual.dtype]
    atol = 1e-7 if actual.dtype == torch.float16 else 1e-37  # their subnormals
    torch.testing.assert_close(actual.double(), expected, rtol=rtol, atol=atol)


def check_rewrites(logits, top_k, top_p, temperature):
    probs = logits.softmax(-1)
    assert_probs_close(
        aiter_like.softmax(logits, temperature), reference.softmax(logits, temperature)
    )
    assert_same_bits(
        aiter_like.top_k_mask_logits(logits, top_k), reference.top_k_mask_logits(logits, top_k)
    )
    by_k = aiter_like.top_k_renorm_probs(probs, top_k)
    assert by_k.dtype == probs.dtype
    assert_probs_close(by_k, reference.distribution(probs, top_k=top_k))

    # A token within rounding of the boundary may fall on either side.
    by_p = aiter_like.top_p_renorm_probs(probs, top_p)
    least, most = (reference.distribution(probs, top_p=top_p + d) > 0 for d in (-1e-6, 1e-6))
    assert ((least <= (by_p > 0)) & ((by_p > 0) <= most)).all()
    assert_probs_close(by_p, reference.distribution(probs * (by_p > 0)))


@pytest.mark.quick
@pytest.mark.parametrize("dtype", DTYPES)
def test_rewrites_with_a_setting_per_row(device, dtype):
    check_rewrites(
        random_logits(3, 9001, device).to(dtype),
        top_k=torch.tensor([1, 50, 3000], device=device),
        top_p=torch.tensor([0.3, 0.9, 1.0], device=device),
        temperature=torch.tensor([0.7, 1.0, 5.0], device=device),
    )


LAYOUTS = {
    "random": lambda x: x,
    "peaked": lambda x: 1.5 * x,
    "sorted": lambda x: x.sort().values,
    "few values": lambda x: (x / 4).round(),
    "a stretch unmasked": lambda x: x.masked_fill(torch.ones_like(x).triu(150) > 0, -torch.inf),
}


@given(
    vocabulary=st.integers(1, 300) | st.integers(4000, 9000),
    layout=st.sampled_from(list(LAYOUTS)),
    dtype=st.sampled_from(DTYPES),
    margin=st.sampled_from([0, 1, 8]),
    top_k=st.integers(-1, 30) | st.integers(31, 400),
    top_p=st.floats(0, 1),
    temperature=st.floats(0.5, 4),
)
def test_rewrites_of_any_shape(
    device, vocabulary, layout, dtype, margin, top_k, top_p, temperature
):
    logits = LAYOUTS[layout](random_logits(2, vocabulary, device)).to(dtype)
    check_rewrites(Guards().around(logits, [1, margin]), top_k, top_p, temperature)


def test_rewrites_of_long_rows(device, on_gpu):
    for shape in [(300, 129_280), (2, 1 << 21)] if on_gpu else [(1, 270_001)]:
        check_rewrites(random_logits(*shape, device), 1000, 0.9, 0.8)


def test_top_p_counts_a_long_tail_of_tiny_probabilities(device):
    probs = torch.full((1, 100_000), 4e-10, device=device)
    probs[0, :2] = torch.tensor([0.5, 0.5 - 4e-5])
    probs[0, 50_000:] = 3e-10
    assert aiter_like.top_p_renorm_probs(probs, 1 - 2.5e-5).count_nonzero() == 50_000


def test_masking_with_fewer_than_k_finite_logits_changes_nothing(device):
    logits = torch.tensor([[2, -torch.inf, 1, -torch.inf]], device=device)
    assert_same_bits(aiter_like.top_k_mask_logits(logits, 3), logits)


def test_rewrites_of_special_values(device):
    nan, inf = torch.nan, torch.inf

    def assert_rows(rewrite, rows, setting, expected):
        actual = rewrite(torch.tensor(rows, device=device), setting)
        torch.testing.assert_close(actual.cpu(), torch.tensor(expected), equal_nan=True)

    logits = [[nan, 1, 1], [inf, 3, inf], [-inf, -inf, -inf], [-3e38, 3e38, 0]]
    assert_rows(aiter_like.softmax, logits, 1, [[nan, 0.5, 0.5], [0.5, 0, 0.5], [0] * 3, [0, 1, 0]])
    assert_rows(aiter_like.softmax, [[1.0, 2, 2]], 0, [[0, 0.5, 0.5]])
    assert_rows(aiter_like.top_k_mask_logits, [[nan, 1, 2]], 1, [[nan, -inf, 2]])
    probs, kept = [[nan, 0.2, 0.8], [0, 0, 0], [nan] * 3], [[nan, 0, 1], [0, 0, 0], [nan] * 3]
    assert_rows(aiter_like.top_k_renorm_probs, probs, 1, kept)
    assert_rows(aiter_like.top_p_renorm_probs, probs, 0.5, kept)


# ---- Speculation.


@pytest.mark.parametrize("vocabulary", [40, 4200])
def test_speculation_follows_the_target(device, on_gpu, vocabulary):
    requests = 20_000 if on_gpu else 600 if vocabulary < 100 else 100
    draft = (random_logits(2, vocabulary, device) / 2).softmax(-1)
    target = (random_logits(3, vocabulary, device) / 2).softmax(-1)
    target[:2] = (target[:2] + draft / 2) / 1.5
    proposed = torch.multinomial(draft, requests, replacement=True).T
    tokens, accepted, emitted = aiter_like.chain_speculative_sampling(
        draft.expand(requests, -1, -1), proposed, target.expand(requests, -1, -1)
    )
    steps = torch.arange(3, device=device)
    assert torch.equal(tokens >= 0, steps <= emitted[:, None])
    assert (tokens[:, :2] == proposed)[steps[:2] < emitted[:, None]].all()
    for step in range(3):
        assert_drawn_from(tokens[emitted >= step, step], target[step])

    # The rejected step is tested afresh, so it can count as accepted as well.
    chance = (target[:2] / draft).clamp(max=1).gather(1, proposed.T).T
    later = chance * (steps[:2] >= emitted[:, None])
    assert abs((accepted - emitted).sum() - later.sum()) < 4 * (later * (1 - later)).sum().sqrt()


@pytest.mark.quick
def test_speculation_with_certain_outcomes(device):
    steps = 70  # more than a wave
    target = torch.eye(8, device=device)[torch.arange(steps + 1) % 8].expand(4, -1, -1)
    draft, proposed = target[:, :steps].clone(), (torch.arange(steps) % 8).repeat(4, 1).to(device)
    draft[1, 66], proposed[1, 66] = draft[1, 67], proposed[1, 67]  # rejected
    proposed[2, 3:] = -1  # a short draft
    proposed[3, 1] = 5  # neither model allows it, and nothing is left over
    counts = torch.full((2, 4), 100, dtype=torch.int32, device=device)
    tokens, _, _ = aiter_like.chain_speculative_sampling(draft, proposed, target, *counts)
    assert (counts - 100).tolist() == [[70, 69, 3, 69], [70, 66, 3, 1]]
    for row, emitted in zip(tokens.tolist(), (70, 66, 3, 1), strict=True):
        assert row == [i % 8 if i <= emitted else -1 for i in range(steps + 1)]
