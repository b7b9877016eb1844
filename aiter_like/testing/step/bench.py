"""One layer's MLA decode step without its matrix products: `step-b<batch>`, at 4,096 keys and 16
heads. It is a norm, the fused cache op, scheduling, attention and merging, in one graph."""

from functools import partial

import torch
from torch import Tensor

import aiter_like
from aiter_like.bench.harness import Peer, Row, Workload
from aiter_like.bench.timing import Work
from aiter_like.testing.cache.cases import Arguments, fused_arguments, run_and_check_fused
from aiter_like.testing.mla.bench import flashinfer_mla
from aiter_like.testing.mla.cases import assert_attention_matches, expected_mla, mla_arguments

_KEYS, _HEADS, _PAGE_SIZE, _HIDDEN = 4096, 16, 64, 7168


def _flashinfer(hidden: Tensor, f: Arguments, a: Arguments) -> Work:
    """Its schedule is made on the host beforehand, and is not timed."""
    import flashinfer

    attend, batch = flashinfer_mla(a, 1), len(hidden)
    angles = torch.cat([f["cos_cache"], f["sin_cache"]], -1).float()
    requests = torch.arange(batch + 1).to(a["kv_lens"])
    where = requests[:batch], a["kv_lens"] - 1, a["ckv_cache"], a["kpe_cache"]
    pages = a["page_table"][a["page_table"] >= 0], requests * (_KEYS // _PAGE_SIZE)
    last_page_lens = torch.full_like(a["kv_lens"], _PAGE_SIZE)
    q_pe, k_pe = f["q_pe"].flatten(1), f["k_pe"].flatten(1)

    def run() -> object:
        flashinfer.rmsnorm(hidden, hidden[0])
        flashinfer.rmsnorm(f["q_nope"], f["q_weight"], out=a["q_nope"])
        kv_c = flashinfer.rmsnorm(f["kv_c"][:, 0], f["k_weight"])
        flashinfer.apply_rope_with_cos_sin_cache_inplace(f["positions"], q_pe, k_pe, 64, angles)
        flashinfer.append_paged_mla_kv_cache(kv_c, k_pe, *where, *pages, last_page_lens)
        return attend()

    return run


def step(batch: int, device: str = "cuda") -> Workload:
    hidden = torch.randn(batch, _HIDDEN, dtype=torch.bfloat16, device=device)
    f = fused_arguments(device, tokens=batch, heads=_HEADS, cache_dtype=None)
    a = mla_arguments(device, [_KEYS] * batch, heads=_HEADS, page_size=_PAGE_SIZE)
    cache = torch.cat([a["ckv_cache"], a["kpe_cache"]], -1).nan_to_num()[:, :, None]
    last_pages = a["page_table"][:, _KEYS // _PAGE_SIZE - 1]
    f |= {"kv_cache": cache, "slot_mapping": (last_pages + 1) * _PAGE_SIZE - 1}
    a |= {"q_nope": f["q_out"][..., :512], "q_pe": f["q_pe"]}
    a |= {"ckv_cache": cache[:, :, 0, :512], "kpe_cache": cache[:, :, 0, 512:]}
    writing = {**f, "k_pe_cache": cache[..., 512:]}

    def run() -> tuple[Tensor, Tensor]:
        aiter_like.rmsnorm(hidden, hidden[0])
        aiter_like.fused_qk_norm_rope_group_quant_concat_and_cache_mla(**writing)
        state: tuple[Tensor, Tensor] = aiter_like.mla_attention(**a, return_lse=True)
        return state

    def check() -> None:
        run_and_check_fused(f)
        assert_attention_matches(run(), expected_mla(a))

    return Workload(
        run=run,
        check=check,
        bytes_read=batch * (_KEYS + _HEADS + 1) * 1152 + hidden.nbytes,
        bytes_written=batch * _HEADS * 1024 + hidden.nbytes,
        peers=(Peer("flashinfer", "flashinfer", partial(_flashinfer, hidden, f, a)),),
    )


ROWS = [Row(f"step-b{batch}", partial(step, batch)) for batch in (1, 8, 128)]
