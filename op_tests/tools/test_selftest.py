"""Each family has checks for `aiter-like selftest`, and they pass on every back end."""

import pytest
import torch

from aiter_like.jit.recipe import families
from aiter_like.testing.probe import selftest as probe
from aiter_like.testing.selftest import run_family


# Sampling's hundreds of draws take minutes when sanitized, and it has quick tests of its own.
@pytest.mark.parametrize(
    "family",
    [
        name if name == "sampling" else pytest.param(name, marks=pytest.mark.quick)
        for name in families()
    ],
)
def test_the_checks_pass(device, family):
    outcomes = list(run_family(family, device))
    assert len({outcome.check for outcome in outcomes}) == len(outcomes) > 0
    assert [outcome.traceback for outcome in outcomes if outcome.error] == []


@pytest.mark.gpu
def test_a_launch_on_the_wrong_stream_is_caught(device, monkeypatch):
    launch, wrong = probe.run_instruction, torch.cuda.Stream(priority=-1)

    def launch_elsewhere(*arguments):
        with torch.cuda.stream(wrong):
            launch(*arguments)

    monkeypatch.setattr(probe, "run_instruction", launch_elsewhere)
    checks = dict(probe.checks(device))
    for name in ("kernels run on a side stream", "kernels are captured in a graph"):
        with pytest.raises(AssertionError, match="not launched on torch's current stream"):
            checks[name]()
