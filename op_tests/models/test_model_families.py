"""Under the transformers back end, each model family equals its eager self or is refused by name.

The reference stands in for the kernel here, so that any head size runs, in fp32, where a lost mask
or keyword cannot hide in rounding. test_models.py runs the back end on the kernel.
"""

import os
import re

import huggingface_hub
import pytest
import tiny_models
import torch
from transformers.masking_utils import create_sliding_window_causal_mask

import aiter_like
import aiter_like.compat.transformers
from aiter_like.device import best_device
from aiter_like.testing import relative_error
from aiter_like.testing.attention import reference

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore")]

# What must become of these families: None, or the reason for a refusal.
SAMPLE = {
    "aimv2": None,
    "bart": None,
    "bert": None,
    "deepseek_v32": None,
    "gpt_oss": None,
    "llama": None,
    "minimax_m3_vl_text": None,
    "modernbert": None,
    "paligemma": None,
    "t5": None,
    "vit": None,
    "bloom": "BloomModel computes attention itself",
    "roformer": "RoFormerModel computes attention itself",
    "sam_vision_model": "SamVisionModel computes attention itself",
    "pegasus_x": "PegasusXModel does not take SDPA's masks",
    "deepseek_v4": "DeepseekV4Model does not take SDPA's masks",
    "splinter": "SplinterModel does not take SDPA's masks",
}
EVERYTHING = os.environ.get("AITER_LIKE_TEST_ALL_ARCHS") or best_device().type == "cuda"


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    made = []

    def attention(q, *args, **options):
        made.append(options)
        return reference.paged_attention(q, *args, **options)[0].to(q.dtype)

    monkeypatch.setattr(aiter_like, "paged_attention", attention)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)  # for default backbones
    with torch.no_grad():
        yield made


def refusal(family):
    """The message, or None if the family is right. Skips one that does not run tiny on eager."""
    # These take every mask for a bool one, so their eager attention inverts its own.
    failures, theirs = [], "sdpa" if re.fullmatch(r"nemotron\w*_asr\w*", family) else "eager"
    for is_narrowed in (True, False):
        try:
            found = tiny_models.results(tiny_models.build(family, "aiter_like", is_narrowed))
        except Exception as error:
            if str(error).startswith('attn_implementation="aiter_like"'):
                return str(error)
            found = error
        try:
            expected = tiny_models.results(tiny_models.build(family, theirs, is_narrowed))
        except Exception as error:
            failures.append(f"{error!r:.90}")
            continue
        if isinstance(found, Exception):
            raise found
        for ours, wanted in zip(found, expected, strict=True):
            assert torch.equal(ours.isfinite(), finite := wanted.isfinite())
            assert torch.equal(ours[finite], wanted[finite]) or (
                relative_error(ours[finite], wanted[finite]) < 1e-3
            )
        return None
    reason = f"{family} cannot be built tiny: {failures[0]}"
    return pytest.fail(reason) if family in SAMPLE else pytest.skip(reason)


@pytest.mark.parametrize("family", SAMPLE)
def test_known_families(family, calls):
    message = refusal(family)
    if SAMPLE[family] is None:
        assert message is None
        assert calls
    else:
        assert re.search(SAMPLE[family], message)


@pytest.mark.parametrize(
    ("family", "windows"),
    [("llama", {(-1, -1)}), ("mistral", {(3, -1)}), ("modernbert", {(-1, -1), (2, 2)})],
)
def test_padding_and_windows_need_no_dense_mask(calls, family, windows):
    with torch.inference_mode():
        tiny_models.results(tiny_models.build(family, "aiter_like"))
    assert (calls[0]["causal"], calls[0]["mask"]) == (family != "modernbert", None)
    assert {(call["window_left"], call["window_right"]) for call in calls} >= windows
    assert {call["mask"].shape[1:3] for call in calls if call["mask"] is not None} == {(1, 1)}


def test_a_mask_that_was_written_is_read_whole(calls):
    model, ids = tiny_models.build("mistral", "aiter_like"), torch.arange(3, 9)[None]
    with torch.inference_mode():
        mask = create_sliding_window_causal_mask(model.config, model.embed_tokens(ids), None, None)
        mask[..., 0] = True
        results = [model(ids, attention_mask=each).last_hidden_state for each in (mask, None)]
    assert torch.equal(calls[0]["mask"], mask)
    assert relative_error(*results) > 0.01


OTHERS = (
    sorted(tiny_models.CLASSES.keys() - SAMPLE) if EVERYTHING else ["clip", "jamba", "qwen2_vl"]
)


@pytest.mark.parametrize("family", OTHERS)
def test_any_family_is_right_or_refused(family):
    refusal(family)
