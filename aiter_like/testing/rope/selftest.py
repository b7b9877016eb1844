from collections.abc import Callable
from functools import partial

import torch

import aiter_like
from aiter_like.testing import assert_rounded_alike
from aiter_like.testing.cache.cases import Arguments
from aiter_like.testing.paged.cases import (
    rope_append_arguments,
    rope_concat_arguments,
    run_and_check,
)
from aiter_like.testing.rope import norm_rope, reference
from aiter_like.testing.selftest import Checks


def _rotate(device: torch.device) -> None:
    q, k = torch.randn(2, 19, 4, 128, dtype=torch.bfloat16, device=device)
    positions = torch.randint(1 << 20, (19,), device=device)
    angles = reference.computed_table(positions, 128)
    for found, x in zip(aiter_like.apply_rope_pos_ids(q, k, positions), (q, k), strict=True):
        assert_rounded_alike(found, reference.rotate_first(x, angles, True).bfloat16(), atol=2e-6)


def _append(device: torch.device, name: str, make: Callable[..., Arguments]) -> None:
    run_and_check(getattr(aiter_like, name), getattr(reference, name), make(device, tokens=19))


def checks(device: torch.device) -> Checks:
    yield "apply_rope_pos_ids", partial(_rotate, device)
    gqa = partial(norm_rope.gqa_arguments, device)
    yield "fused_qk_norm_rope_and_cache", lambda: norm_rope.run_and_check_gqa(gqa())
    for name, make in (
        ("rope_quantize_fp8_append_paged_kv_cache", rope_append_arguments),
        ("fused_qk_rope_concat_and_cache_mla", rope_concat_arguments),
    ):
        yield name, partial(_append, device, name, make)
