"""What the timers assume of a GPU's memory, on the figures that each card's runtime reports."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from aiter_like import device as devices
from aiter_like.bench.timing import flush_bytes
from aiter_like.compat.aiter.test_common import _sets_to_outgrow_caches

pytestmark = pytest.mark.host

GPU, MIB = torch.device("cuda", 0), 1 << 20
CARDS = {  # architecture, L2 in MiB, memory clock in kHz, bus width
    "H100": ("9.0", 50, 2_619_000, 5120),
    "MI300X": ("gfx942:sramecc+:xnack-", 4, 1_300_000, 8192),
    "MI355X": ("gfx950:sramecc+:xnack-", 4, 2_000_000, 8192),
}


def pretend(monkeypatch, card):
    arch, l2_mib, clock, bus = CARDS[card]
    properties = SimpleNamespace(L2_cache_size=l2_mib * MIB, gcnArchName=arch, major=9, minor=0)
    replies = [(0, value) for value in (1, l2_mib * MIB, clock, bus, 1)]
    monkeypatch.setattr(torch.version, "hip", "7.0" if arch.startswith("gfx") else None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: card)
    monkeypatch.setattr(devices, "find_spec", lambda name: True)
    for ask in ("_ask_cuda", "_ask_hip"):
        monkeypatch.setattr(devices, ask, lambda index: replies)


@pytest.mark.parametrize(
    ("card", "flush_mib", "data_sheet", "fp8"),
    [
        ("H100", 128, 3.35e12, torch.float8_e4m3fn),
        ("MI300X", 512, 5.3e12, torch.float8_e4m3fnuz),
        ("MI355X", 512, 8e12, torch.float8_e4m3fn),
    ],
)
def test_a_cards_flush_bandwidth_and_fp8(monkeypatch, card, flush_mib, data_sheet, fp8):
    with monkeypatch.context() as patch:
        pretend(patch, card)
        assert flush_bytes(GPU) == flush_mib * MIB
        assert devices.describe(GPU).peak_bandwidth == pytest.approx(data_sheet, rel=0.03)
        assert devices.native_e4m3(GPU) == fp8


@pytest.mark.parametrize(("free_mib", "copies"), [(100 << 10, 512), (1 << 10, 8)])
def test_aiters_timer_outgrows_the_infinity_cache_within_free_memory(monkeypatch, free_mib, copies):
    tensor = Mock(torch.Tensor, is_cuda=True, device=GPU)
    tensor.untyped_storage().nbytes.return_value = 64 * MIB
    with monkeypatch.context() as patch:
        pretend(patch, "MI300X")
        patch.setattr(torch.cuda, "mem_get_info", lambda device: (free_mib * MIB, 192 << 30))
        assert _sets_to_outgrow_caches([tensor]) == 1 + copies
