"""vLLM's and FlashInfer's kernels for the gated delta rule. Each takes the arguments of our op.

A prefill peer is spared what vLLM launches around it. It gets dense inputs and dense states and,
except for FlashKDA, normalised queries and keys and activated gates.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from aiter_like.bench.harness import Peer
from aiter_like.bench.timing import Work
from aiter_like.bench.vllm_peers import peer
from aiter_like.testing.deltanet import reference
from aiter_like.testing.deltanet.cases import Arguments

_FLA = "vllm.third_party.flash_linear_attention.ops"
_KIMI = "vllm.models.kimi_k3.nvidia.ops.third_party.kda"
_FLASH_KDA = "_flashkda_C.abi3.so"
_Prepare = Callable[[Arguments], Work | dict[str, Work]]


def _in_vllm(path: str) -> Path | None:
    spec = find_spec("vllm")
    found = Path(spec.origin).parent / path if spec and spec.origin else None
    return found if found and found.exists() else None


def _packed(a: Arguments) -> Tensor:
    return torch.cat([a[name].flatten(1) for name in "qkv"], 1)


def _triton_decode(a: Arguments) -> Work:
    decode = import_module(f"{_FLA}.fused_recurrent").fused_recurrent_gated_delta_rule_packed_decode
    inputs = _packed(a), a["g"], a["beta"], a["a_log"], a["dt_bias"], a["q"].shape[2] ** -0.5
    state, out = a["state"].clone(), a["v"].new_empty(a["v"].shape)[:, None]
    return lambda: decode(*inputs, state, out, a["state_indices"], True)[0][:, 0]


def _triton_kda_decode(a: Arguments) -> Work:
    decode = import_module(f"{_KIMI}.fused_recurrent").fused_recurrent_kda_packed_decode
    inputs = _packed(a), a["g"][None], a["beta"][None], a["a_log"], a["dt_bias"], a["lower_bound"]
    state = a["state"].clone()
    return lambda: decode(*inputs, state, a["state_indices"])[0][0]


def _prepared(a: Arguments) -> list[Tensor]:
    q, k = (reference.l2_normalize(a[name].float()).to(a["v"].dtype) for name in "qk")
    g = reference.gate(a["g"], a["a_log"], a["dt_bias"], None).float()
    return [x.contiguous() for x in (q, k, a["v"], g, a["beta"].float().sigmoid())]


def _dense_states(a: Arguments) -> Arguments:
    states = a["state"][a["state_indices"]]
    return {"initial_state": states, "output_final_state": True, "cu_seqlens": a["qo_indptr"]}


def _triton_prefill(a: Arguments) -> Work:
    rule = import_module(f"{_FLA}.chunk").chunk_gated_delta_rule
    prefill = partial(rule, *(x[None] for x in _prepared(a)), **_dense_states(a))
    return lambda: prefill()[0][0]


def _flashinfer_prefill(a: Arguments) -> dict[str, Work]:
    q, k, v, g, beta = _prepared(a)
    rule = import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule
    prefill = partial(rule, q, k, v, g.exp(), beta, backend="flashinfer", **_dense_states(a))

    def run(use_cp: bool) -> Tensor:
        out: Tensor = prefill(use_cp=use_cp)[0]
        return out

    return {f"use_cp={use_cp}": partial(run, use_cp) for use_cp in (False, True)}


def _flashinfer_decode(a: Arguments) -> Work:
    q, k, v, g, beta = (a[name].contiguous()[:, None] for name in ("q", "k", "v", "g", "beta"))
    decode = partial(
        import_module("flashinfer.gdn_decode").gated_delta_rule_decode_pretranspose,
        q, k, v, None, a["a_log"], g, a["dt_bias"], beta, output=torch.empty_like(v),
        initial_state=a["state"].clone(), initial_state_indices=a["state_indices"],
    )  # fmt: skip
    return lambda: decode()[0][:, 0]


def _flashinfer_kda_decode(a: Arguments) -> Work:
    inputs = (a[name].contiguous()[:, None] for name in ("q", "k", "v", "g", "beta"))
    decode = partial(
        import_module("flashinfer.kda").recurrent_kda, *inputs, a["a_log"], a["dt_bias"].flatten(),
        initial_state=a["state"].clone(), ssm_state_indices=a["state_indices"],
        use_gate_in_kernel=True, lower_bound=a["lower_bound"], beta_is_logit=True,
    )  # fmt: skip
    return lambda: decode()[0][:, 0]


def _flash_kda(a: Arguments) -> Work:
    torch.ops.load_library(str(_in_vllm(_FLASH_KDA)))
    ops, (tokens, heads, dim) = torch.ops._flashkda_C, a["v"].shape
    q, k, v, g, beta = (a[name].contiguous()[None] for name in ("q", "k", "v", "g", "beta"))
    state, out = a["state"][a["state_indices"]], torch.empty_like(v)
    workspace = v.new_empty(ops.get_workspace_size(tokens, heads, len(state)), dtype=torch.uint8)
    prefill = partial(
        ops.fwd, q, k, v, g, beta, dim**-0.5, out, workspace, a["a_log"], a["dt_bias"],
        a["lower_bound"], a["qo_indptr"], state, torch.empty_like(state),
    )  # fmt: skip
    return lambda: (prefill(), out[0])[1]


def peers_for(a: Arguments) -> tuple[Peer, ...]:
    """Those that can run here. FlashInfer's KDA prefill needs Blackwell, and is left out."""
    is_kda, is_prefill = a["g"].dim() == 3, "qo_indptr" in a
    if is_kda and is_prefill:
        return tuple(peer("FlashKDA", _flash_kda, a)) if _in_vllm(_FLASH_KDA) else ()
    kernels: dict[tuple[bool, bool], tuple[_Prepare, _Prepare]] = {
        (False, False): (_triton_decode, _flashinfer_decode),
        (True, False): (_triton_kda_decode, _flashinfer_kda_decode),
        (False, True): (_triton_prefill, _flashinfer_prefill),
    }
    triton, flashinfer = kernels[is_kda, is_prefill]
    peers = peer("FLA", triton, a) if _in_vllm("triton_utils") else []
    if torch.version.cuda and torch.cuda.get_device_capability() >= (9, 0):
        peers.append(Peer("flashinfer", "flashinfer", partial(flashinfer, a)))
    return tuple(peers)
