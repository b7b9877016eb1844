"""Bad input to the sampling ops: right or refused."""

import inspect

import pytest
import torch

import aiter_like


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def call(op, device, **changes):
    good = {
        "probs": torch.full((2, 8), 1 / 8),
        "logits": torch.zeros(2, 8),
        "top_k": 3,
        "top_p": 0.5,
        "min_p": 0.5,
        "uniforms": torch.zeros(2),
        "draft_probs": torch.full((2, 1, 8), 1 / 8),
        "draft_token_ids": integers(2, 1),
        "target_probs": torch.full((2, 2, 8), 1 / 8),
    }
    function = getattr(aiter_like, op)
    parameters = inspect.signature(function).parameters
    arguments = {name: good[name] for name, p in parameters.items() if p.default is p.empty}
    return function(
        **{k: v.to(device) if torch.is_tensor(v) else v for k, v in (arguments | changes).items()}
    )


PLAIN, TOP_P = "sampling_from_probs", "top_p_sampling_from_probs"
BOTH, UNIFORMS = "top_k_top_p_sampling_from_logits", "sampling_from_uniforms"
CHAIN = "chain_speculative_sampling"
REFUSALS = [
    (PLAIN, "probs", [[1.0]], TypeError, "be a tensor, got list"),
    (PLAIN, "probs", torch.ones(8), ValueError, r"shape \[rows, vocabulary\], got \[8\]"),
    (PLAIN, "probs", torch.ones(2, 8).double(), TypeError, "or float16, got float64"),
    (PLAIN, "probs", torch.ones(8, 2).T, ValueError, "stride 1 on its last axis"),
    (PLAIN, "probs", torch.ones(2, 0), ValueError, "at least 1 token, got 0"),
    (PLAIN, "probs", torch.ones(0, (1 << 24) + 1), ValueError, "at most 16777216 entries"),
    (PLAIN, "indices", torch.zeros(2), TypeError, "int32 or int64, got float32"),
    (PLAIN, "indices", integers(2, 1), ValueError, r"shape \[outputs\], got \[2, 1\]"),
    (PLAIN, "indices", [0, 1], TypeError, "be a tensor, got list"),
    (PLAIN, "seed", integers(3), ValueError, "1 entry or one for each of the 2 outputs, got 3"),
    (PLAIN, "seed", torch.zeros(2), TypeError, "int32 or int64, got float32"),
    (PLAIN, "offset", 4, ValueError, "needs a seed"),
    (TOP_P, "top_p", torch.ones(2, 4), ValueError, r"shape \[rows=2\], got \[2, 4\]"),
    (TOP_P, "top_p", 90, ValueError, "from 0 to 1, got 90"),
    (TOP_P, "top_p", torch.nan, ValueError, "from 0 to 1, got nan"),
    (TOP_P, "top_p", None, TypeError, "be a float, got NoneType"),
    ("min_p_sampling_from_probs", "min_p", -0.1, ValueError, "from 0 to 1, got -0.1"),
    (BOTH, "logits", integers(2, 8), TypeError, "got int32"),
    (BOTH, "top_k", integers(3), ValueError, r"shape \[rows=2\], got \[3\]"),
    (BOTH, "top_k", 0.9, TypeError, "be an int, got float"),
    (BOTH, "filter_apply_order", "top_p_first", ValueError, "or 'joint', got 'top_p_first'"),
    (UNIFORMS, "uniforms", torch.zeros(3), ValueError, r"shape \[outputs=2\], got \[3\]"),
    (UNIFORMS, "out", integers(1).expand(3), ValueError, r"shape \[outputs=2\], got \[3\]"),
    ("softmax", "temperature", -1, ValueError, "at least 0 and finite in float32, got -1"),
    ("top_p_renorm_probs", "top_p", torch.ones(1), ValueError, r"shape \[rows=2\], got \[1\]"),
    ("top_k_renorm_probs", "top_k", torch.ones(2), TypeError, "int32 or int64, got float32"),
    ("top_k_mask_logits", "logits", torch.ones(1, 2, 8), ValueError, r"got \[1, 2, 8\]"),
    (CHAIN, "target_probs", torch.ones(2, 1, 8), ValueError, r"steps\+1=2, vocabulary=8\], got"),
    (CHAIN, "draft_token_ids", integers(2, 2), ValueError, r"\[requests=2, steps=1\], got"),
    (CHAIN, "maybe_output_accepted_token_num", torch.zeros(2), TypeError, "int32, got float32"),
]


@pytest.mark.parametrize(("op", "name", "value", "error", "message"), REFUSALS)
def test_a_bad_argument_is_refused_by_name(device, op, name, value, error, message):
    with pytest.raises(error, match=f"^{op}: {name}.* .*{message}|^{op}: {name} {message}"):
        call(op, device, **{name: value})


def test_check_nan(device):
    call(PLAIN, device, check_nan=True)
    with pytest.raises(ValueError, match="probs must not hold NaN"):
        call(PLAIN, device, probs=torch.tensor([[1, torch.nan]]), check_nan=True)


def test_no_rows_is_a_no_op(device):
    assert call(TOP_P, device, probs=torch.ones(0, 5000)).shape == (0,)
    assert call(TOP_P, device, indices=integers(0)).shape == (0,)
    assert call("softmax", device, logits=torch.ones(0, 5000)).shape == (0, 5000)


@pytest.mark.quick
def test_a_negative_row_is_padding_and_one_past_the_last_is_reported(device):
    options = {"probs": torch.eye(3), "return_valid": True}
    tokens, valid = call(PLAIN, device, indices=torch.tensor([2, -1]), **options)
    aiter_like.synchronize()
    assert (tokens.tolist(), valid.tolist()) == ([2, 0], [True, False])
    tokens, valid = call(PLAIN, device, indices=torch.tensor([3, 1, 1 << 32]), **options)
    with pytest.raises(IndexError, match=f"{PLAIN}: indices holds a row past the last"):
        aiter_like.synchronize()
    assert (tokens.tolist(), valid.tolist()) == ([0, 1, 0], [False, True, False])


def test_a_draft_token_past_the_vocabulary_is_reported(device):
    tokens, _, emitted = call(CHAIN, device, draft_token_ids=torch.tensor([[8], [7]]))
    with pytest.raises(IndexError, match=f"{CHAIN}: draft_token_ids holds a token past"):
        aiter_like.synchronize()
    assert emitted.tolist() == [0, 1]
    assert tokens.max() < 8
