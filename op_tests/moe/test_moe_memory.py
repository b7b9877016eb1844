"""The memory through which ranks on different GPUs signal each other."""

import ctypes

import pytest
import torch

from aiter_like.jit.loader import load
from aiter_like.jit.recipe import Recipe
from aiter_like.jit.target import target_for
from aiter_like.ops.moe.peers import peer_memory


@pytest.mark.quick
def test_the_module_exports_an_allocator_for_torch(device):
    module = ctypes.CDLL(load(Recipe("moe", target_for(device))).__file__)
    module.allocate_peer_memory.restype = ctypes.c_void_p
    size = ctypes.c_size_t(4096)
    memory = module.allocate_peer_memory(size, 0, None)
    assert memory
    module.free_peer_memory(ctypes.c_void_p(memory), size, 0, None)


@pytest.mark.gpu
def test_peer_memory_is_apart_from_torchs_own_and_is_reused(device):
    memory = peer_memory(32 << 20, device).fill_(3)
    address = memory.data_ptr()
    assert memory.eq(3).all()
    (segment,) = (s for s in torch.cuda.memory_snapshot() if s["address"] == address)
    assert tuple(segment["segment_pool_id"]) != (0, 0)

    del memory
    assert peer_memory(32 << 20, device).data_ptr() == address
