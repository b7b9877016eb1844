from functools import partial
from typing import Any

import torch

import aiter_like
from aiter_like.testing.paged import reference
from aiter_like.testing.paged.cases import append_arguments, run_and_check, slot_arguments
from aiter_like.testing.selftest import Checks


def _write(device: torch.device, name: str, **options: Any) -> None:
    if name.startswith("append"):
        arguments = append_arguments(device, tokens=37, **options)
    else:
        arguments = slot_arguments(device, name, tokens=37, **options)
    run_and_check(getattr(aiter_like, name), getattr(reference, name), arguments, exact=True)


def checks(device: torch.device) -> Checks:
    cases: dict[str, dict[str, Any]] = {
        "append_paged_kv_cache": {"kv_layout": "HND"},
        "append_paged_mla_kv_cache": {"kv_heads": None, "widths": (512, 64)},
        "concat_and_cache_mla": {"widths": (512, 64), "cache_dtype": torch.float8_e4m3fn},
        "reshape_and_cache_flash": {"cache_dtype": torch.float8_e4m3fnuz},
        "reshape_and_cache": {"asm_layout": True},
    }
    for name, options in cases.items():
        yield name, partial(_write, device, name, **options)
