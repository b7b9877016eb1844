"""An expert-parallel MoE layer, checked against the same layer on one device.

    torchrun --nproc-per-node 4 examples/expert_parallel_moe.py [--transport collective]

It uses a GPU for each rank and NCCL or RCCL. With fewer GPUs than ranks, or none, it uses gloo.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor

import aiter_like
from aiter_like.testing import relative_error

HIDDEN, INNER, EXPERTS, TOP_K, MAX_TOKENS = 256, 128, 16, 4, 32


def moe_layer(
    a2a: aiter_like.MoeAlltoAll, x: Tensor, router: Tensor, w1: Tensor, w2: Tensor, first: int
) -> Tensor:
    """`w1` and `w2` are this rank's experts, which start at the model's expert `first`."""
    weights, ids = aiter_like.moe_route(x.float() @ router, TOP_K)
    received = a2a.dispatch(
        ids, [x, ids, weights], MAX_TOKENS, invalid_token_expert_id=-1, expert_id_payload_index=1
    )
    x, ids, weights = (tensor.flatten(0, 1) for tensor in received)  # unused rows have ids of -1
    computed = aiter_like.moe_experts(
        x, w1, w2, weights, ids, first_expert=first, num_experts=EXPERTS
    )
    return a2a.combine(computed.view(a2a.ep_size, MAX_TOKENS, HIDDEN), MAX_TOKENS)


def in_plain_torch(x: Tensor, router: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    logits, ids = (x.float() @ router).topk(TOP_K)
    gate, up = torch.einsum("th,tkih->tki", x.float(), w1[ids].float()).chunk(2, -1)
    inner = torch.nn.functional.silu(gate) * up
    return torch.einsum("tk,tki,tkhi->th", logits.softmax(-1), inner, w2[ids].float())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", choices=["peer", "collective"])
    transport = parser.parse_args().transport

    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    device, rank, ranks = "cuda" if gpus else "cpu", dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # the same model on every rank
    router = torch.randn(HIDDEN, EXPERTS, device=device) / HIDDEN**0.5
    w1 = (torch.randn(EXPERTS, 2 * INNER, HIDDEN, device=device) / HIDDEN**0.5).bfloat16()
    w2 = (torch.randn(EXPERTS, HIDDEN, INNER, device=device) / INNER**0.5).bfloat16()
    own = torch.arange(EXPERTS).tensor_split(ranks)[rank].tolist()
    a2a = aiter_like.MoeAlltoAll(
        None, MAX_TOKENS, TOP_K, EXPERTS, hidden_size=HIDDEN, transport=transport
    )

    torch.manual_seed(1 + rank)  # but its own tokens, and its own number of them
    x = torch.randn(MAX_TOKENS - rank % 8, HIDDEN, device=device).bfloat16()
    out = moe_layer(a2a, x, router, w1[own], w2[own], own[0])
    aiter_like.synchronize()

    error = relative_error(out, in_plain_torch(x, router, w1, w2))
    if not error < 1e-2:
        raise SystemExit(f"rank {rank}: the layer is wrong, with a relative error of {error:.1e}")
    print(f"rank {rank}, {a2a.transport}: matches the layer on one device to {error:.1e}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
