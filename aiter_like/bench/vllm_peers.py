"""FlashAttention 3, FlashMLA and DeepGEMM, as vLLM's wheel has them compiled.

Only their own files are loaded, since importing vLLM is slow and changes the process. Each function
takes the arguments of one of our ops, and gives the same work to a peer, with its schedule made.
"""

import atexit
import importlib.metadata
import runpy
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aiter_like.bench.harness import Peer
from aiter_like.bench.timing import Work
from aiter_like.bench.workloads import side_by_side
from aiter_like.testing.mla.cases import Arguments

_VERSION = "0.36."  # these are vLLM's private interfaces, and they change between versions
_SPLITS = 1, 0, 2, 4, 8, 16, 32, 64, 128  # with 0, FA3 chooses
_MOST_PARTIAL_ROWS = 1 << 19  # splits x tokens x heads. More would only be slower


@cache
def _folder() -> Path | None:
    spec = find_spec("vllm")
    if not (spec and spec.origin and torch.version.cuda):
        return None
    version, capability = importlib.metadata.version("vllm"), torch.cuda.get_device_capability()
    if version.startswith(_VERSION) and capability == (9, 0):
        return Path(spec.origin).parent
    warnings.warn(
        f"FA3, FlashMLA and DeepGEMM are skipped: they need vLLM {_VERSION}x and compute "
        f"capability (9, 0), got {version} and {capability}",
        stacklevel=1,
    )
    return None


def peer(name: str, prepare: Callable[..., Work | Mapping[str, Work]], *args: Any) -> list[Peer]:
    """Empty unless vLLM's kernels can run here."""
    return [Peer(name, "vllm", partial(prepare, *args))] if _folder() else []


def _path(name: str) -> str:
    return f"{_folder()}/{name}"


@cache
def _fa3() -> dict[str, Any]:
    torch.ops.load_library(_path("vllm_flash_attn/_vllm_fa3_C.abi3.so"))
    return runpy.run_path(_path("vllm_flash_attn/flash_attn_interface.py"))


@cache
def _flashmla(library: str = "_flashmla_C") -> Any:
    torch.ops.load_library(_path(f"{library}.abi3.so"))
    return getattr(torch.ops, library)


@cache
def _deepgemm() -> Any:
    torch.ops.load_library(_path("third_party/deep_gemm/_C_extension.abi3.so"))
    torch.ops.deep_gemm.init(_path("third_party/deep_gemm"))
    atexit.register(torch.ops.deep_gemm.shutdown)
    return torch.ops.deep_gemm


def _page_table(a: Arguments) -> Tensor:
    """An engine pads its tables with a page that exists."""
    table: Tensor = a["page_table"].clamp(min=0)
    return table


def _fa3_settings(a: Arguments, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> dict[str, Work]:
    is_paged = "page_table" in a
    lens = a["kv_lens"] if is_paged else a["kv_indptr"].diff().int()
    starts = torch.arange(len(q) + 1).to(lens) if a["qo_indptr"] is None else a["qo_indptr"]
    shared = {
        "max_seqlen_q": int(starts.diff().max()),
        "max_seqlen_k": int(lens.max()),
        "cu_seqlens_q": starts,
        "causal": a.get("causal", True),
        "window_size": (a["window_left"], 0) if "window_left" in a else (-1, -1),
    }
    schedule = partial(
        _fa3()["get_scheduler_metadata"], len(lens), num_heads_q=q.shape[1],
        num_heads_kv=k.shape[-2], headdim=q.shape[2], headdim_v=v.shape[-1], cache_seqlens=lens,
        qkv_dtype=q.dtype, page_size=k.shape[1] if is_paged else None,
        has_softcap="softcap" in options, **shared,
    )  # fmt: skip
    if is_paged:
        options |= {"seqused_k": lens, "block_table": _page_table(a)}
    else:
        options |= {"cu_seqlens_k": a["kv_indptr"]}
    attend = partial(_fa3()["flash_attn_varlen_func"], q, k, v, fa_version=3, **shared, **options)
    settings: dict[str, Work] = {}
    for splits in _SPLITS:
        if splits <= 1 or splits * q.shape[0] * q.shape[1] <= _MOST_PARTIAL_ROWS:
            name, run = f"num_splits={splits}", partial(attend, num_splits=splits)
            settings[name] = run
            metadata = schedule(num_splits=splits)
            settings[f"{name}, scheduler_metadata"] = partial(run, scheduler_metadata=metadata)
    return settings


def fa3_attention(a: Arguments) -> dict[str, Work]:
    k, v = (a["k"], a["v"]) if "k" in a else (a["k_cache"], a["v_cache"])
    options = {}
    if a["q"].itemsize == 1:
        batch = len(a["kv_indptr"]) - 1 if "k" in a else len(a["kv_lens"])
        options = {f"{x}_descale": a[f"{x}_scale"].expand(batch, k.shape[-2]) for x in "qkv"}
    if "sinks" in a:
        options["s_aux"] = a["sinks"].bfloat16()
    if "logits_soft_cap" in a:
        options["softcap"] = a["logits_soft_cap"]
    return _fa3_settings(a, a["q"], k, v, **options)


def fa3_mla(a: Arguments) -> dict[str, Work]:
    k, v = a["kpe_cache"][:, :, None], a["ckv_cache"][:, :, None]
    return _fa3_settings(a, a["q_pe"], k, v, q_v=a["q_nope"], softmax_scale=a["sm_scale"])


def _whole_queries(a: Arguments, batch: int) -> Tensor:
    return side_by_side(a["q_nope"], a["q_pe"]).unflatten(0, (batch, -1))


def flashmla_dense(a: Arguments) -> Work:
    lens, keys = a["kv_lens"], side_by_side(a["ckv_cache"], a["kpe_cache"])[:, :, None]
    q = _whole_queries(a, len(lens))
    inputs = q, keys, 512, lens, _page_table(a), a["sm_scale"], True
    if q.itemsize == 1:
        ops = _flashmla("_flashmla_extension_C")
        schedule = ops.get_mla_decoding_metadata_dense_fp8(lens, q.shape[1] * q.shape[2], 1)
        return lambda: ops.fwd_kvcache_mla_fp8(*inputs, *schedule, a["q_scale"], a["ckv_scale"])[0]
    attend = partial(_flashmla().dense_decode_fwd, *inputs)
    schedule = attend(None, None, None)[2:]
    return lambda: attend(*schedule, None)[0]


def flashmla_sparse_decode(a: Arguments, packed: Tensor, batch: int) -> Work:
    inputs = _whole_queries(a, batch), packed, a["slots"].unflatten(0, (batch, -1)), None, None
    attend, rest = _flashmla().sparse_decode_fwd, (None, None, None, 512, a["sm_scale"])
    schedule = attend(*inputs, None, None, *rest)[2:]
    return lambda: attend(*inputs, *schedule, *rest)[0]


def flashmla_sparse_prefill(a: Arguments) -> Work:
    keys = side_by_side(a["ckv_cache"], a["kpe_cache"]).flatten(0, 1)[:, None]
    inputs = side_by_side(a["q_nope"], a["q_pe"]), keys, a["slots"][:, None], a["sm_scale"], 512
    return lambda: _flashmla().sparse_prefill_fwd(*inputs, None, None, None)[0]


def deepgemm_paged(a: Arguments) -> Work:
    """It leaves the scores of unseen keys unwritten."""
    q, pages = a["q"].unflatten(0, (len(a["kv_lens"]), -1)), a["k_cache"].view(torch.uint8)
    lens = a["kv_lens"][:, None] - torch.arange(q.shape[1]).flip(0).to(a["kv_lens"])
    ops = _deepgemm()
    schedule = ops.get_paged_mqa_logits_metadata(lens, pages.shape[1], ops.get_num_sms())
    inputs = q, None, pages[:, :, None], a["weights"], lens, _page_table(a), schedule
    return partial(ops.fp8_fp4_paged_mqa_logits, *inputs, a["max_kv_len"])


def deepgemm_ragged(a: Arguments) -> Work:
    """For one request. It leaves the scores of unseen keys unwritten."""
    inputs = (a[name] for name in ("k", "k_scale", "weights", "key_begins", "key_ends"))
    return partial(_deepgemm().fp8_fp4_mqa_logits, a["q"], None, *inputs, len(a["k"]))
