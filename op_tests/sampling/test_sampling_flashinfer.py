"""Top-k and sampling beside FlashInfer itself. We promise its distributions, not its tokens."""

import pytest
import torch

from aiter_like.compat import flashinfer as ours
from aiter_like.testing.sampling import reference
from aiter_like.testing.sampling.cases import assert_drawn_from, random_logits

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def theirs():
    return pytest.importorskip("flashinfer")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_top_k_selects_the_same_values(theirs, device, dtype):
    scores = torch.randn(4, 131_072, device=device).to(dtype)
    assert torch.equal(ours.top_k(scores, 2048, True)[0], theirs.top_k(scores, 2048, True)[0])


@pytest.mark.parametrize(
    ("op", "setting"),
    [
        ("softmax", 0.7),
        ("top_k_mask_logits", 50),
        ("top_k_renorm_probs", 50),
        ("top_p_renorm_probs", 0.5),
    ],
)
def test_rewrites_agree(theirs, device, op, setting):
    scores = random_logits(4, 32_000, device)
    if op.endswith("probs"):
        scores = scores.softmax(-1)
    actual, expected = (getattr(module.sampling, op)(scores, setting) for module in (ours, theirs))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize(
    ("op", "filters"),
    [
        ("top_p", {"top_p": 0.6}),
        ("top_k", {"top_k": 9}),
        ("min_p", {"min_p": 0.1}),
        ("top_k_top_p", {"top_k": 20, "top_p": 0.5}),
        ("top_k_top_p", {"top_k": 20, "top_p": 0.5, "filter_apply_order": "joint"}),
    ],
)
def test_both_draw_from_the_reference_distribution(theirs, device, op, filters):
    probs = random_logits(1, 2000, device).softmax(-1)
    for module in (ours, theirs):
        sample = getattr(module.sampling, f"{op}_sampling_from_probs")
        tokens = sample(probs.repeat(10_000, 1), **filters)
        assert_drawn_from(tokens, reference.distribution(probs, **filters))
