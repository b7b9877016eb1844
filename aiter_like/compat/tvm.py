"""Importing this registers the 13 functions of FlashInfer's TVM wrapper with apache-tvm-ffi.

Fetch one with `tvm_ffi.get_global_func("flashinfer.<name>")`. It takes tensors from any DLPack
library, writes into the caller's outputs, and runs on the FFI's current stream. lse is in base 2.
"""

import inspect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import tvm_ffi
from torch import Tensor

import aiter_like
from aiter_like.compat._requests import even_indptr
from aiter_like.compat.flashinfer._attention import Scoring, attend, with_kv_lens

_Function = Callable[..., None]

_LOG2_E = math.log2(math.e)
_NONE, _ROPE, _ALIBI = range(3)
_HND = 1
_CHOICES = {"handler_id": 8, "handler_idx": 8, "pos_encoding_mode": 3, "kv_layout": 2}
_DATA, _FP32, _INDEX = (torch.float16, torch.bfloat16), (torch.float32,), (torch.int32, torch.int64)

# Each tensor's dtypes and axes, by parameter name. A named axis has one size throughout a call.
_TENSORS = {
    name: (dtypes, axes.split())
    for names, dtypes, axes in [
        ("q_data output q v_a v_b v_merged v v_other", _DATA, "tokens num_qo_heads head_dim"),
        ("lse s_a s_b s_merged s s_other", _FP32, "tokens num_qo_heads"),
        ("pages", _DATA, "pages 2 num_kv_heads page_size head_dim"),
        ("k_data v_data", _DATA, "keys num_kv_heads head_dim"),
        ("o", _DATA, "tokens num_qo_heads*head_dim"),
        ("k", _DATA, "tokens num_kv_heads head_dim"),
        ("qo_indptr kv_indptr page_table_indptr indptr", _INDEX, "batch_size+1"),
        ("last_page_len k_rope_pos_offset offsets", _INDEX, "batch_size"),
        ("page_table_values", _INDEX, "entries"),
        ("q_offset q_offset_map", _INDEX, "tokens"),
        ("probs", _FP32, "rows vocabulary"),
        ("top_p", _FP32, "rows"),
        ("uniform_samples", _FP32, "outputs"),
        ("row_indices sampled_token_ids", _INDEX, "outputs"),
    ]
    for name in names.split()
}


class _Call:
    """Turns one call's arguments into torch tensors, and holds them to each other."""

    def __init__(self, op: str, arguments: dict[str, Any]) -> None:
        self.op, self.device = op, torch.device("cpu")
        self.sizes = {name: value for name, value in arguments.items() if isinstance(value, int)}
        self.learn({"2": 2})
        self.first: str | None = None
        self.data_dtypes: tuple[torch.dtype, ...] = _DATA

    def tensor(
        self, name: str, value: Any, dtypes: tuple[torch.dtype, ...], axes: list[str]
    ) -> Tensor:
        if not hasattr(value, "__dlpack__"):
            raise TypeError(f"{self.op}: {name} must be a tensor, got {type(value).__name__}")
        strides = list(getattr(value, "strides", ()))
        if any(stride < 0 for stride in strides):  # torch would abort the process
            raise ValueError(f"{self.op}: {name} must have no negative stride, got {strides}")
        tensor = torch.from_dlpack(value)
        if self.first is None:
            self.first, self.device = name, tensor.device
        if tensor.device != self.device:
            raise ValueError(
                f"{self.op}: {name} must be on {self.device} like {self.first}, got {tensor.device}"
            )
        allowed = self.data_dtypes if dtypes is _DATA else dtypes
        if tensor.dtype not in allowed:
            message = f"must have dtype {' or '.join(map(str, allowed))}, got {tensor.dtype}"
            raise TypeError(f"{self.op}: {name} {message.replace('torch.', '')}")
        if dtypes is _DATA:
            self.data_dtypes = (tensor.dtype,)
        self.hold_shape(name, tensor, axes)
        return tensor

    def hold_shape(self, name: str, tensor: Tensor, axes: list[str]) -> None:
        expected = [
            self.sizes.get(axis, size) for axis, size in zip(axes, tensor.shape, strict=False)
        ]
        if len(axes) != tensor.dim() or expected != list(tensor.shape):
            known = (f"{a}={self.sizes[a]}" if a in self.sizes and a != "2" else a for a in axes)
            raise ValueError(
                f"{self.op}: {name} must have shape [{', '.join(known)}], got {list(tensor.shape)}"
            )
        self.learn(dict(zip(axes, tensor.shape, strict=True)))

    def learn(self, found: dict[str, int]) -> None:
        sizes = self.sizes
        sizes |= found
        if "batch_size+1" in sizes:
            sizes["batch_size"] = sizes["batch_size+1"] - 1
        if "batch_size" in sizes:
            sizes["batch_size+1"] = sizes["batch_size"] + 1
        if "num_qo_heads" in sizes and "head_dim" in sizes:
            sizes["num_qo_heads*head_dim"] = sizes["num_qo_heads"] * sizes["head_dim"]

    def stream(self) -> AbstractContextManager[object]:
        if self.device.type != "cuda":
            return nullcontext()
        kind = "rocm" if torch.version.hip else "cuda"
        if handle := tvm_ffi.get_raw_stream(tvm_ffi.device(kind, self.device.index)):
            return torch.cuda.stream(torch.cuda.get_stream_from_external(handle, self.device))
        return torch.cuda.stream(torch.cuda.default_stream(self.device))


def _registered(prefix: str = "", **own_axes: str) -> Callable[[_Function], _Function]:
    """Registers a function under its name, less the underscore. Keywords override `_TENSORS`."""

    def register(function: _Function) -> _Function:
        op = f"flashinfer.{prefix}{function.__name__[1:]}"
        names = list(inspect.signature(function).parameters)

        def checked(*values: Any) -> None:
            if len(values) != len(names):
                raise TypeError(f"{op}: takes {len(names)} arguments, got {len(values)}")
            arguments = dict(zip(names, values, strict=True))
            call = _Call(op, arguments)
            for name, value in arguments.items():
                if name in _CHOICES and value not in range(_CHOICES[name]):
                    raise ValueError(f"{op}: {name} must be 0 to {_CHOICES[name] - 1}, got {value}")
                if name in _TENSORS:
                    dtypes, axes = _TENSORS[name]
                    axes = own_axes[name].split() if name in own_axes else axes
                    if name in ("k", "v") and arguments.get("kv_layout") == _HND:
                        axes = [axes[1], axes[0], axes[2]]
                    arguments[name] = call.tensor(name, value, dtypes, axes)
            with call.stream():
                function(**arguments)

        tvm_ffi.register_global_func(op, checked)
        return function

    return register


def _attend(
    attention: Callable[..., Any], q: Tensor, causal: int, pos_encoding_mode: int,
    rope: aiter_like.AttentionRope, scaling_factor: float = 1, **arguments: Any,
) -> None:  # fmt: skip
    """FlashInfer's conventions, except that RoPE takes its positions from the caller."""
    mode = "ALIBI" if pos_encoding_mode == _ALIBI else "NONE"
    sm_scale = scaling_factor / math.sqrt(max(q.shape[2], 1))
    scoring = Scoring(bool(causal), mode, -1, None, sm_scale, None, None)
    arguments["rope"] = rope if pos_encoding_mode == _ROPE else None
    attend(attention.__name__, attention, q, scoring, return_lse=False, **arguments)


_kernel = _registered("attention_kernel_")

# fmt: off

@_kernel
def _prefill_with_paged_kv_cache(
    handler_id: int, q_data: Tensor, qo_indptr: Tensor, pages: Tensor,
    page_table_indptr: Tensor, page_table_values: Tensor, last_page_len: Tensor,
    k_rope_pos_offset: Tensor, q_offset: Tensor, output: Tensor, lse: Tensor, causal: int,
    pos_encoding_mode: int, rope_scale: float, rope_theta: float, attn_score_scaling_factor: float,
) -> None:
    rope = aiter_like.AttentionRope(rope_theta, rope_scale, q_offset, k_rope_pos_offset)
    k_cache, v_cache = pages.transpose(2, 3).unbind(1)
    indices = with_kv_lens(
        {"kv_indptr": page_table_indptr, "last_page_len": last_page_len}, pages.shape[3]
    )
    _attend(
        aiter_like.paged_attention, q_data, causal, pos_encoding_mode, rope,
        attn_score_scaling_factor, k_cache=k_cache, v_cache=v_cache, qo_indptr=qo_indptr,
        page_table=page_table_values, **indices, out=output, lse=lse,
    )


@_registered(
    "attention_kernel_", q_data="batch_size num_qo_heads head_dim", q_offset="batch_size",
    output="batch_size num_qo_heads head_dim", lse="batch_size num_qo_heads",
)
def _decode_with_paged_kv_cache(
    handler_id: int, q_data: Tensor, pages: Tensor, page_table_indptr: Tensor,
    page_table_values: Tensor, last_page_len: Tensor, k_rope_pos_offset: Tensor, q_offset: Tensor,
    output: Tensor, lse: Tensor, pos_encoding_mode: int, rope_scale: float, rope_theta: float,
    attn_score_scaling_factor: float,
) -> None:
    _prefill_with_paged_kv_cache(
        handler_id, q_data, even_indptr(len(q_data), 1, q_data.device), pages, page_table_indptr,
        page_table_values, last_page_len, k_rope_pos_offset, q_offset, output, lse, False,
        pos_encoding_mode, rope_scale, rope_theta, attn_score_scaling_factor,
    )


@_kernel
def _prefill_with_ragged_kv_cache(
    q_data: Tensor, qo_indptr: Tensor, k_data: Tensor, v_data: Tensor, kv_indptr: Tensor,
    q_offset_map: Tensor, k_rope_pos_offset: Tensor, output: Tensor, lse: Tensor, causal: int,
    pos_encoding_mode: int, rope_scale: float, rope_theta: float, attn_score_scaling_factor: float,
) -> None:
    rope = aiter_like.AttentionRope(rope_theta, rope_scale, q_offset_map, k_rope_pos_offset)
    _attend(
        aiter_like.ragged_attention, q_data, causal, pos_encoding_mode, rope,
        attn_score_scaling_factor, k=k_data, v=v_data, qo_indptr=qo_indptr, kv_indptr=kv_indptr,
        out=output, lse=lse,
    )


@_kernel
def _prefill_with_paged_kv_cache_begin_forward(
    handler_idx: int, float_workspace_buffer: object, int_workspace_buffer: object,
    qo_indptr: Tensor, kv_indptr: Tensor, batch_size: int, num_qo_heads: int, num_kv_heads: int,
    head_dim: int, page_size: int, copy_stream: object,
) -> None:
    """Attention plans itself on the device, so all that is left here is to check the arguments."""


@_kernel
def _decode_with_paged_kv_cache_begin_forward(
    handler_idx: int, float_workspace_buffer: object, int_workspace_buffer: object,
    page_table_indptr: Tensor, last_page_len: Tensor, num_qo_heads: int, num_kv_heads: int,
    head_dim: int, page_size: int, pos_encoding_mode: int, copy_stream: object,
) -> None:
    """As above."""


@_kernel
def _prefill_with_ragged_kv_cache_begin_forward(
    float_workspace_buffer: object, int_workspace_buffer: object, qo_indptr: Tensor,
    kv_indptr: Tensor, batch_size: int, num_qo_heads: int, num_kv_heads: int, head_dim: int,
    copy_stream: object,
) -> None:
    """As above."""


@_registered(k="keys num_kv_heads head_dim", v="keys num_kv_heads head_dim")
def _single_prefill(
    q: Tensor, k: Tensor, v: Tensor, tmp: object, causal: int, kv_layout: int,
    pos_encoding_mode: int, allow_fp16_qk_reduction: int, rope_scale: float, rope_theta: float,
    o: Tensor,
) -> None:
    if kv_layout == _HND:
        k, v = k.transpose(0, 1), v.transpose(0, 1)
    _attend(
        aiter_like.ragged_attention, q, causal, pos_encoding_mode,
        aiter_like.AttentionRope(rope_theta, rope_scale), k=k, v=v,
        qo_indptr=even_indptr(1, len(q), q.device), kv_indptr=even_indptr(1, len(k), q.device),
        out=o.unflatten(1, q.shape[1:]),
    )


@_registered(
    q="num_qo_heads head_dim", k="keys num_kv_heads head_dim", v="keys num_kv_heads head_dim",
    o="num_qo_heads*head_dim",
)
def _single_decode(
    q: Tensor, k: Tensor, v: Tensor, tmp: object, kv_layout: int, pos_encoding_mode: int,
    rope_scale: float, rope_theta: float, o: Tensor,
) -> None:
    _single_prefill(
        q[None], k, v, tmp, False, kv_layout, pos_encoding_mode, False, rope_scale, rope_theta,
        o[None],
    )


@_registered()
def _merge_state(
    v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor, v_merged: Tensor, s_merged: Tensor
) -> None:
    aiter_like.merge_attention(v_a, s_a / _LOG2_E, v_b, s_b / _LOG2_E, out=v_merged, lse=s_merged)
    s_merged.mul_(_LOG2_E)


@_registered()
def _merge_state_in_place(v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor) -> None:
    _merge_state(v, s, v_other, s_other, v, s)


@_registered()
def _batch_qk_apply_rotary_in_place(
    q: Tensor, k: Tensor, indptr: Tensor, offsets: Tensor, batch_size: int, num_qo_heads: int,
    num_kv_heads: int, head_dim: int, rope_scale: float, rope_theta: float,
) -> None:
    aiter_like.apply_rope_inplace(
        q, k, indptr, offsets, rope_scale=rope_scale, rope_theta=rope_theta
    )


@_registered("sampling.")
def _parallel_sampling_from_prob(
    probs: Tensor, uniform_samples: Tensor, row_indices: Tensor, sampled_token_ids: Tensor
) -> None:
    aiter_like.sampling_from_uniforms(probs, uniform_samples, row_indices, out=sampled_token_ids)


@_registered("sampling.", uniform_samples="rounds outputs")
def _parallel_top_p_sampling_from_prob(
    probs: Tensor, uniform_samples: Tensor, row_indices: Tensor, top_p: Tensor,
    sampled_token_ids: Tensor,
) -> None:
    aiter_like.sampling_from_uniforms(
        probs, uniform_samples, row_indices, top_p=top_p, out=sampled_token_ids
    )
