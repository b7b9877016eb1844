"""Rows for planning a decode step: `plan-<mla or gqa>-b<batch>`, with lengths up to 4,096."""

from functools import partial

import torch

from aiter_like import plan_attention
from aiter_like.bench.harness import Row, Workload
from aiter_like.testing.attention.cases import attention_arguments, run_and_check_attention
from aiter_like.testing.mla.cases import mla_arguments, run_and_check_mla


def _lengths(batch: int) -> list[int]:
    return torch.randint(1, 4097, (batch,)).tolist()


def mla(batch: int) -> Workload:
    a = mla_arguments("cuda", _lengths(batch), heads=16, page_size=64)
    run = partial(plan_attention, a["kv_lens"], num_tokens=batch, num_heads=16)
    return Workload(run, lambda: run_and_check_mla(a | {"plan": run()}), a["kv_lens"].nbytes, 0)


def gqa(batch: int) -> Workload:
    a = attention_arguments("cuda", _lengths(batch), heads=32, kv_heads=8, head_dim=128)
    run = partial(
        plan_attention, a["kv_lens"], num_tokens=batch, num_heads=32, num_kv_heads=8, head_dim=128
    )
    return Workload(
        run, lambda: run_and_check_attention(a | {"plan": run()}), a["kv_lens"].nbytes, 0
    )


ROWS = [
    Row(f"plan-{kind.__name__}-b{batch}", partial(kind, batch), time_host=True)
    for kind in (mla, gqa)
    for batch in (8, 128)
]
