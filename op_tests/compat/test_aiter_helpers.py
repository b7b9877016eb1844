"""`aiter.test_common`, with which aiter's programs check and time their ops."""

import logging
import math

import pytest
import torch

from aiter_like.compat import aiter
from aiter_like.compat.aiter.test_common import benchmark, checkAllclose, perftest, run_perftest


def test_a_program_for_aiter_runs(device):
    @perftest(num_iters=3)
    def normed(x, weight):
        return aiter.rms_norm(x, weight, 1e-6)

    @benchmark()
    def row(tokens, dtype=aiter.dtypes.bf16):
        x = torch.randn(tokens, 128, dtype=dtype, device=device)
        out, us = normed(x, x[0])
        quantized, scales = aiter.per_group_quant_hip(out, quant_dtype=aiter.dtypes.fp8)
        expected = torch.rms_norm(x.float(), (128,), x[0].float(), 1e-6)
        return {"us": us, "err": checkAllclose(quantized.float() * scales, expected, rtol=0.07)}

    result = row(5)
    assert result.pop("us") > 0
    assert result == {"tokens": 5, "dtype": torch.bfloat16, "err": 0}


def test_check_allclose_logs_and_raises_only_when_asked(caplog):
    a, b = torch.ones(2, 100)
    a[:4] = 1.25
    with caplog.at_level(logging.INFO, "aiter"):
        assert checkAllclose(b, b) == 0
        assert checkAllclose(a, b, catastrophic_check=True, max_abs_delta=0.25) == 0.04
        assert checkAllclose(a, b, tol_err_ratio=0.03, msg="op ") == 0.04
        assert checkAllclose(a, b, printLog=False) == 0.04
    assert [line.split("] ")[1].split(":")[0] for line in caplog.messages] == [
        "passed",
        "warning",
        "failed",
    ]
    with pytest.raises(AssertionError, match=r"4 of 100 elements differ, by up to 0\.25"):
        checkAllclose(a, b, max_abs_delta=0.2)
    for value in (1.6, math.nan):
        a[0] = value
        with pytest.raises(AssertionError):
            checkAllclose(a, b, catastrophic_check=True)


@pytest.mark.parametrize("options", [{}, {"use_cuda_event": True}, {"testGraph": True}])
def test_the_timer_rotates_copies_and_ends_on_the_callers_arguments(device, options):
    x = torch.zeros(4, device=device)
    result, us = run_perftest(
        torch.Tensor.add_, x, other=1, num_iters=7, num_rotate_args=3, **options
    )
    assert result is x
    assert us > 0
    assert x.tolist() == [2 + 3] * 4
    with pytest.raises(NotImplementedError, match="needTrace"):
        run_perftest(torch.neg, x, needTrace=True)
