"""MLA whose queries and cache are all fp8 with single scales, so that Q K is in fp8."""

import pytest
import torch

from aiter_like.jit.target import target_for
from aiter_like.testing import marked
from aiter_like.testing.mla.cases import mla_arguments, run_and_check_mla


def arguments(device, *lengths, **options):
    """In the GPU's own format, with another scale for each field."""
    scaling = (target_for(device).hardware.fp8 or torch.float8_e4m3fn, "static", 0)
    a = mla_arguments(device, *lengths, cache_scaling=scaling, q_scaling=scaling, **options)
    return a | {"q_scale": 1 / 16, "ckv_scale": a["ckv_scale"] / 2, "kpe_scale": 1 / 16}


@pytest.mark.quick
@pytest.mark.parametrize("heads", [16, 40])
def test_each_field_has_its_own_scale(device, heads):
    a = arguments(device, [330, 0, 21], [2, 1, 1], heads=heads, page_size=5)
    a["page_table"][0, 3] = -1
    run_and_check_mla(a)


@pytest.mark.parametrize("heads", [5, 64])
@pytest.mark.parametrize(
    ("latent_dim", "rope_dim", "value_includes_pe"),
    [
        (512, 32, False),
        (512, 0, False),
        (256, 64, False),
        (448, 64, True),
        (64, 64, True),
        pytest.param(128, 32, True, marks=pytest.mark.quick),
    ],
)
def test_narrower_rows(device, heads, latent_dim, rope_dim, value_includes_pe):
    widths = {"latent_dim": latent_dim, "rope_dim": rope_dim}
    run_and_check_mla(
        arguments(device, [100, 7], heads=heads, value_includes_pe=value_includes_pe, **widths)
    )


@pytest.mark.parametrize("heads", [16, 64])
def test_an_fp16_output(device, heads):
    out = marked((1, heads, 512), torch.float16, device)
    run_and_check_mla(arguments(device, [100], heads=heads, out=out))
