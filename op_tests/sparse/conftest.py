import pytest
import torch

from aiter_like.testing.indexer.cases import matrix_e4m3


@pytest.fixture(params=["bf16", "fp8"])
def dtype(request, device):
    """Of the indexer's queries: one that it widens keys for, and one that it multiplies in fp8."""
    return torch.bfloat16 if request.param == "bf16" else matrix_e4m3(device)
