from functools import partial
from typing import Any

import torch

import aiter_like
from aiter_like.testing import assert_same_bits
from aiter_like.testing.sampling import reference
from aiter_like.testing.sampling.cases import assert_drawn_from, random_logits
from aiter_like.testing.selftest import Checks


def _draw(device: torch.device, name: str, **filters: Any) -> None:
    logits = random_logits(1, 3000, device)
    scores = logits if name.endswith("logits") else logits.softmax(-1)
    rows = torch.zeros(240, dtype=torch.int32, device=device)
    tokens = getattr(aiter_like, name)(scores, **filters, indices=rows, seed=1, offset=0)
    assert_drawn_from(tokens, reference.distribution(reference.softmax(logits), **filters))


def _rewrite(device: torch.device) -> None:
    logits = random_logits(3, 32000, device)
    found = aiter_like.softmax(logits).double()
    torch.testing.assert_close(found, reference.softmax(logits), rtol=1e-5, atol=1e-12)
    masked = aiter_like.top_k_mask_logits(logits, 50)
    assert_same_bits(masked, reference.top_k_mask_logits(logits, 50))


def checks(device: torch.device) -> Checks:
    cases: dict[str, dict[str, Any]] = {
        "sampling_from_probs": {},
        "top_p_sampling_from_probs": {"top_p": 0.9},
        "top_k_top_p_sampling_from_logits": {"top_k": 50, "top_p": 0.9},
    }
    for name, filters in cases.items():
        yield name, partial(_draw, device, name, **filters)
    yield "softmax and top_k_mask_logits", partial(_rewrite, device)
