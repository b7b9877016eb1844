import torch

from aiter_like.bench.floor import move_bytes
from aiter_like.testing import assert_same_bits
from aiter_like.testing.selftest import Checks


def checks(device: torch.device) -> Checks:
    def copy() -> None:
        source, destination = torch.rand(2, 5000, 4, device=device)
        move_bytes(source, destination)
        assert_same_bits(destination, source)

    yield "a plain copy", copy
