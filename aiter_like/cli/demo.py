"""`aiter-like demo`."""

import torch

from aiter_like.bench.timing import time_in_graph
from aiter_like.device import best_device
from aiter_like.jit.target import target_for
from aiter_like.testing import relative_error
from aiter_like.testing.cache.bench import fused
from aiter_like.testing.cache.cases import fused_arguments, run_and_check_fused
from aiter_like.testing.cache.reference import dequantize_mla_cache


def demo() -> None:
    """Run the fused MLA cache op at DeepSeek-V3's widths on the best device present."""
    device = best_device()
    target = target_for(device)
    tokens, heads = (16 if target.simulated else 4096), 128
    where = "simulated on the CPU" if target.simulated else torch.cuda.get_device_name(device)
    print("op:        fused_qk_norm_rope_group_quant_concat_and_cache_mla")
    print(f"shape:     {tokens} tokens, {heads} heads, 512 + 64 wide, bf16 in, fp8 cache")
    print(f"back end:  {target.vendor} {target.arch}, {where}", flush=True)

    torch.manual_seed(0)
    ours = fused_arguments(device, tokens=tokens, heads=heads)
    try:
        expected = run_and_check_fused(ours)
    except AssertionError as error:
        raise RuntimeError(f"the op does not match the reference: {error}") from error
    keys = [dequantize_mla_cache(a["kv_cache"], a["slot_mapping"]) for a in (ours, expected)]
    queries = [a["q_out"][..., :512] for a in (ours, expected)]
    print(
        f"error:     {relative_error(*queries):.1e} in q_out, {relative_error(*keys):.1e} in the "
        "cache (relative, against the torch reference)"
    )
    if not target.simulated:
        load = fused(tokens, heads)
        time_us = time_in_graph(load.run)
        moved = load.bytes_read + load.bytes_written
        print(f"bandwidth: {moved / time_us / 1e3:.0f} GB/s ({time_us:.1f} µs a call)")
