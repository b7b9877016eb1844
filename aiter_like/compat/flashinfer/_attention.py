"""What FlashInfer's prefill and decode interfaces share."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aiter_like.compat._requests import request_of_each_token
from aiter_like.compat._unsupported import refuse_unless_default
from aiter_like.compat.flashinfer._masks import checked_mask, packed, require_bytes
from aiter_like.ops.attention.gqa import AttentionRope, Scale, paged_attention

DataType = str | torch.dtype | None
PagedCache = Tensor | tuple[Tensor, Tensor]


class Scoring(NamedTuple):
    """The settings that `plan` takes and `forward` overwrites."""

    causal: bool
    pos_encoding_mode: str
    window_left: int
    logits_soft_cap: float | None
    sm_scale: float | None
    rope_scale: float | None
    rope_theta: float | None


class Shape(NamedTuple):
    num_qo_heads: int
    num_kv_heads: int
    head_dim_qk: int
    head_dim_vo: int
    page_size: int | None


def forbids_splits(fixed_split_size: int | None, disable_split_kv: bool) -> bool:
    """Either is FlashInfer's way to ask for batch invariance."""
    return disable_split_kv or (fixed_split_size or 0) > 0


def token_major(op: str, kv_layout: str, *tensors: Tensor) -> list[Tensor]:
    if kv_layout not in ("NHD", "HND"):
        raise ValueError(f"{op}: kv_layout must be 'NHD' or 'HND', got {kv_layout!r}")
    return [t if kv_layout == "NHD" else t.transpose(-2, -3) for t in tensors]


def _alibi_slopes(heads: int, device: torch.device) -> Tensor:
    head = torch.arange(heads, dtype=torch.float32, device=device)
    whole = 1 << heads.bit_length() - 1
    return torch.exp2(torch.where(head < whole, head + 1, head - whole + 0.5) * (-8 / whole))


def scaled(lse: Tensor, factor: float, out: Tensor | None) -> Tensor:
    """torch's `out=` saves a kernel, but refuses tensors that autograd follows."""
    if out is not None and (lse.requires_grad or out.requires_grad):
        return out.copy_(lse * factor)
    return torch.mul(lse, factor, out=out)


def attend(
    op: str, attention: Callable[..., Any], q: Tensor, scoring: Scoring, *, q_scale: Scale = None,
    k_scale: Scale = None, lse: Tensor | None = None, return_lse: bool, **arguments: Any,
) -> Any:  # fmt: skip
    """Calls one of our two ops. FlashInfer's lse is in base 2, and counts the sinks."""
    mode, sinks = scoring.pos_encoding_mode, arguments.get("sinks")
    if mode == "ROPE_LLAMA":
        given = {"theta": scoring.rope_theta, "scale": scoring.rope_scale}
        settings: dict[str, Any] = {name: x for name, x in given.items() if x is not None}
        arguments["rope"] = AttentionRope(**settings)
    elif mode == "ALIBI":
        cap = scoring.logits_soft_cap or None
        refuse_unless_default(f"{op} with ALIBI", sinks=(sinks, None), logits_soft_cap=(cap, None))
        arguments["alibi_slopes"] = _alibi_slopes(q.shape[1], q.device)
    elif mode != "NONE":
        raise ValueError(f"{op}: pos_encoding_mode must be NONE, ROPE_LLAMA or ALIBI, got {mode!r}")
    if lse is not None and (lse.shape, lse.dtype) != (q.shape[:2], torch.float32):
        raise ValueError(
            f"{op}: lse must be float32 {list(q.shape[:2])}, got {lse.dtype} {list(lse.shape)}"
        )
    if q_scale is not None:
        k_scale = q_scale if k_scale is None else q_scale * k_scale
    needs_lse = return_lse or lse is not None
    result = attention(
        q, sm_scale=scoring.sm_scale, causal=scoring.causal, window_left=scoring.window_left,
        logits_soft_cap=scoring.logits_soft_cap, k_scale=k_scale, return_lse=needs_lse, **arguments,
    )  # fmt: skip
    if not needs_lse:
        return result
    out, natural = result
    if sinks is not None:
        natural = torch.logaddexp(natural, sinks)
    if mode == "ALIBI":  # FlashInfer counts a query's position from the request's first query
        qo_indptr, kv_lens = arguments["qo_indptr"], arguments.get("kv_lens")
        lead = (arguments["kv_indptr"].diff() if kv_lens is None else kv_lens) - qo_indptr.diff()
        natural += lead[request_of_each_token(qo_indptr, len(q)), None] * arguments["alibi_slopes"]
    lse = scaled(natural, 1 / math.log(2), lse)
    return (out, lse) if return_lse else out


def output_dtype(q_dtype: torch.dtype) -> torch.dtype:
    """Ours. FlashInfer's default is the queries' own, so fp8 queries must ask for this."""
    is_fp8 = q_dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
    return torch.bfloat16 if is_fp8 else q_dtype


def as_dtype(name: DataType) -> Any:
    return getattr(torch, name, name) if isinstance(name, str) else name


class Wrapper:
    """Keeps what `plan` was given. Lengths and schedules are worked out on the device, so a
    captured `run` follows the buffers, whoever writes them. The workspace only names the device."""

    def __init__(
        self, workspace: Tensor, kv_layout: str, use_cuda_graph: bool, mask_buffer: Tensor | None,
        mask_indptr_buffer: Tensor | None, **buffers: Tensor | None,
    ) -> None:  # fmt: skip
        """`buffers` are named for the arguments of our ops that they hold, or `last_page_len`."""
        self._name, self.device, self._kv_layout = type(self).__name__, workspace.device, kv_layout
        token_major(self._name, kv_layout)
        if use_cuda_graph and any(buffer is None for buffer in buffers.values()):
            raise ValueError(f"{self._name}: use_cuda_graph needs a buffer for each index tensor")
        if use_cuda_graph and mask_buffer is not None:
            require_bytes(self._name, "custom_mask_buf", mask_buffer)
        masks = {"mask": mask_buffer, "mask_indptr": mask_indptr_buffer}
        given = {name: buffer for name, buffer in masks.items() if buffer is not None}
        self._buffers = buffers | given if use_cuda_graph else None
        self._most_tokens: int | None = None
        self._planned: dict[str, object] | None = None

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._buffers is not None

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor
    ) -> None:
        self.device = float_workspace_buffer.device

    def end_forward(self) -> None:
        """Does nothing, as in FlashInfer."""

    def _keep(self, tensors: dict[str, Tensor], tokens: int, non_blocking: bool) -> dict[str, Any]:
        """Copies to the device; for graphs, always to the same addresses."""
        if self._buffers is None:
            return {
                name: new.to(self.device, non_blocking=non_blocking, copy=True)
                for name, new in tensors.items()
            }
        op, kept = f"{self._name}.plan", {}
        for name, new in tensors.items():
            if name not in self._buffers and name != "mask":
                self._buffers[name] = torch.empty_like(new, device=self.device)
            if (buffer := self._buffers.get(name)) is None:
                raise ValueError(f"{op}: with use_cuda_graph, a mask needs custom_mask_buf")
            if len(new) != len(buffer) and not (
                len(new) < len(buffer) and name in ("page_table", "mask")
            ):
                raise ValueError(
                    f"{op}: {name} must fit its buffer of {len(buffer)} entries, got {len(new)}"
                )
            kept[name] = buffer
        if self._most_tokens is None:
            self._most_tokens = tokens
        if tokens > self._most_tokens:
            raise ValueError(
                f"{op}: with use_cuda_graph, there may be no more query tokens than the first "
                f"plan's {self._most_tokens}, got {tokens}"
            )
        for name, new in tensors.items():
            kept[name][: len(new)].copy_(new, non_blocking=non_blocking)
        return kept

    def _masks(
        self, indices: dict[str, Tensor], shape: Shape, custom_mask: Tensor | None,
        packed_custom_mask: Tensor | None,
    ) -> dict[str, Any]:  # fmt: skip
        if shape.page_size is None:
            keys = indices["kv_indptr"].diff()
        else:
            keys = with_kv_lens(indices, shape.page_size)["kv_lens"]
        shapes = list(zip(indices["qo_indptr"].diff().tolist(), keys.tolist(), strict=False))
        mask = checked_mask(f"{self._name}.plan", custom_mask, packed_custom_mask, shapes)
        if mask is None or not self.is_cuda_graph_enabled:
            return {"mask": mask}
        sizes = [q * k for q, k in shapes]
        starts = torch.tensor([0, *accumulate(-(-size // 8) for size in sizes)], device="cpu")
        mask = packed(mask, sizes) if mask.dtype == torch.bool else mask
        return {"mask": mask, "mask_indptr": starts}

    def _plan(
        self, indices: dict[str, Tensor], tokens: int, shape: Shape, scoring: Scoring,
        dtypes: tuple[DataType, DataType, DataType], non_blocking: bool, batch_invariant: bool,
        custom_mask: Tensor | None = None, packed_custom_mask: Tensor | None = None,
    ) -> None:  # fmt: skip
        """`dtypes` are those of the queries, the cache and the output."""
        q_dtype, kv_dtype, out_dtype = (as_dtype(dtype or dtypes[0]) for dtype in dtypes)
        refuse_unless_default(f"{self._name}.plan", o_data_type=(out_dtype, output_dtype(q_dtype)))
        if custom_mask is not None or packed_custom_mask is not None:
            indices = indices | self._masks(indices, shape, custom_mask, packed_custom_mask)
        if shape.page_size is not None and not self.is_cuda_graph_enabled:
            indices = with_kv_lens(indices, shape.page_size)
        self._arguments = self._keep(indices, tokens, non_blocking)
        self._arguments.pop("mask_indptr", None)  # which follows from the lengths
        self._arguments["batch_invariant"] = batch_invariant
        self._arguments["padded_mask"] = self.is_cuda_graph_enabled
        self._scoring, self._tokens = scoring, tokens
        self._planned = {"q_data_type": q_dtype, "kv_data_type": kv_dtype, **shape._asdict()}

    def _run(
        self, attention: Callable[..., Any], q: Tensor, keys: dict[str, Tensor],
        window_left: int | None = None, **options: Any,
    ) -> Any:  # fmt: skip
        op = f"{self._name}.run"
        if self._planned is None:
            raise RuntimeError(f"{op}: call plan first")
        k, v = token_major(op, self._kv_layout, *keys.values())
        found = q.dtype, k.dtype, q.shape[-2], k.shape[-2], q.shape[-1], v.shape[-1], k.shape[-3]
        for (name, planned), value in zip(self._planned.items(), found, strict=True):
            if planned not in (None, value):
                raise ValueError(f"{op}: the plan has {name}={planned}, but the tensors {value}")
        require_planned_tokens(op, self._tokens, q)
        if window_left not in (None, self._scoring.window_left):
            raise ValueError(
                f"{op}: window_left must be the plan's {self._scoring.window_left}, "
                f"got {window_left}"
            )
        options |= zip(keys, (k, v), strict=True)
        arguments = self._arguments
        if "last_page_len" in arguments:
            arguments = with_kv_lens(arguments, k.shape[-3])
        return attend(op, attention, q, self._scoring, **arguments, **options)

    def _run_paged(self, q: Tensor, cache: PagedCache, **options: Any) -> Any:
        """A cache with pages of one key may leave out the axis of the page size."""
        if isinstance(cache, Tensor) and (cache.dim() not in (4, 5) or cache.shape[1] != 2):
            raise ValueError(
                f"{self._name}.run: paged_kv_cache must be a (K, V) pair, or have 4 or 5 axes of "
                f"which the second is 2, got shape {list(cache.shape)}"
            )
        pair = cache.unbind(1) if isinstance(cache, Tensor) else cache
        k, v = (
            t.unsqueeze(1 if self._kv_layout == "NHD" else 2) if t.dim() == 3 else t for t in pair
        )
        return self._run(paged_attention, q, {"k_cache": k, "v_cache": v}, **options)


def require_planned_tokens(op: str, tokens: int, q: Tensor) -> None:
    if len(q) != tokens:
        raise ValueError(f"{op}: the plan has {tokens} query tokens, but the tensors {len(q)}")


def with_kv_lens(indices: dict[str, Any], page_size: int) -> dict[str, Any]:
    """In place of `last_page_len`. A request without pages is padding, whatever that says."""
    indices = dict(indices)
    room = indices.pop("last_page_len") - page_size
    indices["kv_lens"] = room.add(indices["kv_indptr"].diff(), alpha=page_size).clamp_(min=0)
    return indices


def paged_indices(
    op: str, qo_indptr: Tensor, indptr: Tensor, pages: Tensor, last_page_len: Tensor,
    page_size: int, seq_lens: Tensor | None,
) -> dict[str, Tensor]:  # fmt: skip
    """`seq_lens`, if given, overrules `last_page_len`."""
    name, lens = ("last_page_len", last_page_len) if seq_lens is None else ("seq_lens", seq_lens)
    if lens.numel() != len(indptr) - 1:
        raise ValueError(
            f"{op}: {name} must have an entry for each of {len(indptr) - 1} requests, "
            f"got shape {list(lens.shape)}"
        )
    lens = lens.flatten().to(indptr.device)
    if seq_lens is not None:
        lens = lens.int() - (indptr.diff() - 1) * page_size
    return {"qo_indptr": qo_indptr, "kv_indptr": indptr, "page_table": pages, "last_page_len": lens}
