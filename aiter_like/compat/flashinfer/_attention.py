"""What FlashInfer's prefill and decode interfaces share."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aiter_like.compat._requests import entries, lengths_in_keys, request_of_each_token
from aiter_like.compat._unsupported import refuse_unless_default, refuse_unless_none
from aiter_like.compat.flashinfer._buffers import fill
from aiter_like.compat.flashinfer._masks import checked_mask, multi_item_mask, packed, require_bytes
from aiter_like.ops.attention.gqa import AttentionRope, Scale, paged_attention
from aiter_like.ops.attention.plan import AttentionPlan, plan_attention

DataType = str | torch.dtype | None
PagedCache = Tensor | tuple[Tensor, Tensor]

_E4M3 = torch.float8_e4m3fn, torch.float8_e4m3fnuz
_FP4 = torch.uint8, torch.float4_e2m1fn_x2
_16_BIT = torch.bfloat16, torch.float16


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


class Masks(NamedTuple):
    """The arguments of `plan` that describe a mask."""

    custom_mask: Tensor | None = None
    packed_custom_mask: Tensor | None = None
    prefix_len_ptr: Tensor | None = None
    token_pos_in_items_ptr: Tensor | None = None
    token_pos_in_items_len: int = 0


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


def split_cache(op: str, name: str, kv_layout: str, cache: PagedCache) -> list[Tensor]:
    """K and V, in the same layout. With pages of one key, the page size may have no axis."""
    if isinstance(cache, Tensor) and (cache.dim() not in (4, 5) or cache.shape[1] != 2):
        raise ValueError(
            f"{op}: {name} must be a (K, V) pair, or have 4 or 5 axes of which the second is 2, "
            f"got shape {list(cache.shape)}"
        )
    pair = cache.unbind(1) if isinstance(cache, Tensor) else cache
    return [t.unsqueeze(1 if kv_layout == "NHD" else 2) if t.dim() == 3 else t for t in pair]


def group_scales(op: str, kv_layout: str, k: Tensor, kv_cache_sf: PagedCache | None) -> Any:
    """Our keywords for NVFP4's block scales, or for an fp32 scale for each token and head."""
    if kv_cache_sf is None:
        return {}
    if isinstance(kv_cache_sf, Tensor) and k.dim() == 3:
        raise NotImplementedError(f"{op}: for keys without pages, kv_cache_sf must be a pair")
    is_per_row = not isinstance(kv_cache_sf, Tensor) and kv_cache_sf[0].dtype == torch.float32
    pair: Any = [scales[..., None] for scales in kv_cache_sf] if is_per_row else kv_cache_sf
    pair = split_cache(op, "kv_cache_sf", kv_layout, pair) if k.dim() == 4 else pair
    k_scales, v_scales = token_major(op, kv_layout, *pair)
    if k_scales.dtype == torch.uint8:
        k_scales, v_scales = k_scales.view(_E4M3[0]), v_scales.view(_E4M3[0])
    packing = {"cache_dtype": _FP4[1]} if k.dtype == torch.uint8 else {}
    return {"k_group_scale": k_scales, "v_group_scale": v_scales, **packing}


def width_of(rows: Tensor) -> int:
    """In values. FlashInfer takes bytes for NVFP4."""
    return rows.shape[-1] * (2 if rows.dtype in _FP4 else 1)


def finish_lse(lse: Tensor, sinks: Tensor | None, is_natural: bool) -> Tensor:
    """Ours to FlashInfer's, in place."""
    if sinks is not None:
        lse.copy_(torch.logaddexp(lse, sinks))
    return lse if is_natural else lse.mul_(1 / math.log(2))


def attend(
    op: str, attention: Callable[..., Any], q: Tensor, scoring: Scoring, *, q_scale: Scale = None,
    k_scale: Scale = None, lse: Tensor | None = None, return_lse: bool, lse_base: str = "log2",
    lse_layout: str = "NH", **arguments: Any,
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
    if lse_base not in ("log2", "ln") or lse_layout not in ("NH", "HN"):
        raise ValueError(
            f"{op}: lse_base must be 'log2' or 'ln' and lse_layout 'NH' or 'HN', "
            f"got {lse_base!r} and {lse_layout!r}"
        )
    if q_scale is not None:
        k_scale = q_scale if k_scale is None else q_scale * k_scale
    if return_lse or lse is not None:
        shape = q.shape[:2] if lse_layout == "NH" else q.shape[1::-1]
        lse = q.new_empty(shape, dtype=torch.float32) if lse is None else lse
        if (lse.shape, lse.dtype) != (shape, torch.float32):
            raise ValueError(
                f"{op}: lse must be float32 {list(shape)}, got {lse.dtype} {list(lse.shape)}"
            )
        arguments["lse"] = lse if lse_layout == "NH" else lse.T
    result = attention(
        q, sm_scale=scoring.sm_scale, causal=scoring.causal, window_left=scoring.window_left,
        logits_soft_cap=scoring.logits_soft_cap, k_scale=k_scale, return_lse=lse is not None,
        **arguments,
    )  # fmt: skip
    if lse is None:
        return result
    out, natural = result
    if mode == "ALIBI":  # FlashInfer counts a query's position from the request's first query
        qo_indptr, kv_lens = arguments["qo_indptr"], arguments.get("kv_lens")
        lead = (arguments["kv_indptr"].diff() if kv_lens is None else kv_lens) - qo_indptr.diff()
        natural += lead[request_of_each_token(qo_indptr, len(q)), None] * arguments["alibi_slopes"]
    finish_lse(natural, sinks, lse_base == "ln")
    return (out, lse) if return_lse else out


def require_output_dtype(op: str, name: str, out: Any, q: Any, kv: Any) -> None:
    """Each is a dtype. FlashInfer's default for the output is the queries' own."""
    if out not in (*(_16_BIT if q in _E4M3 else [q]), *([kv] if kv in _E4M3 else [])):
        raise NotImplementedError(
            f"{op}: {name}={out} is not supported for {q} queries and {kv} keys"
        )


def new_output(q: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return q.new_empty(*q.shape[:-1], width, dtype=dtype)


def as_dtype(name: DataType) -> Any:
    return getattr(torch, name, name) if isinstance(name, str) else name


class Wrapper:
    """Keeps what `plan` was given. Lengths and schedules are worked out on the device, so a
    captured `run` follows the buffers, whoever writes them. The workspace only names the device."""

    def __init__(
        self, workspace: Tensor, kv_layout: str, use_cuda_graph: bool, mask_buffer: Tensor | None,
        mask_indptr_buffer: Tensor | None, backend: str = "auto", batch_invariant: bool = False,
        most_tokens: int | None = None, **buffers: Tensor | None,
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
        self._buffers: dict[str, Any] | None = buffers | given if use_cuda_graph else None
        self._backend, self._batch_invariant = backend, batch_invariant
        self._most_tokens = most_tokens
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

    def prewarm_paged_kv_stride_variant(self, variant: str = "independent") -> None:
        """Does nothing: our kernels take any strides."""

    def _keep(self, tensors: dict[str, Tensor], tokens: int, non_blocking: bool) -> dict[str, Any]:
        """Copies to the device; for graphs, always to the same addresses."""
        if self._buffers is None:
            return {
                name: new.to(self.device, non_blocking=non_blocking, copy=True)
                for name, new in tensors.items()
            }
        op = f"{self._name}.plan"
        if "mask" in tensors and "mask" not in self._buffers:
            raise ValueError(f"{op}: with use_cuda_graph, a mask needs custom_mask_buf")
        most_tokens = tokens if self._most_tokens is None else self._most_tokens
        if tokens > most_tokens:
            raise ValueError(
                f"{op}: with use_cuda_graph, there may be no more query tokens than "
                f"max_total_num_rows or the first plan's {most_tokens}, got {tokens}"
            )
        for name in tensors.keys() - self._buffers.keys():
            self._buffers[name] = torch.empty_like(tensors[name], device=self.device)
        fill(op, self._buffers, tensors, non_blocking)
        self._most_tokens = most_tokens
        return {name: self._buffers[name] for name in tensors}

    def _masks(self, indices: dict[str, Tensor], shape: Shape, masks: Masks) -> dict[str, Any]:
        op, (custom_mask, packed_custom_mask) = f"{self._name}.plan", masks[:2]
        if shape.page_size is None:
            keys = indices["kv_indptr"].diff()
        else:
            keys = with_kv_lens(indices, shape.page_size)["kv_lens"]
        shapes = list(zip(indices["qo_indptr"].diff().tolist(), keys.tolist(), strict=False))
        if masks.prefix_len_ptr is not None or masks.token_pos_in_items_ptr is not None:
            refuse_unless_none(
                f"{op} with prefix_len_ptr", custom_mask=custom_mask,
                packed_custom_mask=packed_custom_mask,
            )  # fmt: skip
            custom_mask = multi_item_mask(op, *masks[2:], shapes)
        mask = checked_mask(op, custom_mask, packed_custom_mask, shapes)
        if mask is None or not self.is_cuda_graph_enabled:
            return {"mask": mask}
        sizes = [q * k for q, k in shapes]
        starts = torch.tensor([0, *accumulate(-(-size // 8) for size in sizes)], device="cpu")
        mask = packed(mask, sizes) if mask.dtype == torch.bool else mask
        return {"mask": mask, "mask_indptr": starts}

    def _plan(
        self, indices: dict[str, Tensor], tokens: int, shape: Shape, scoring: Scoring,
        dtypes: tuple[DataType, DataType, DataType], non_blocking: bool, forbids_splits: bool,
        masks: Masks | None = None, use_token_head_sf: bool = False,
    ) -> None:  # fmt: skip
        """`dtypes` are those of the queries, the cache and the output."""
        q_dtype, kv_dtype, out_dtype = (as_dtype(dtype or dtypes[0]) for dtype in dtypes)
        require_output_dtype(f"{self._name}.plan", "o_data_type", out_dtype, q_dtype, kv_dtype)
        if masks and any(tensor is not None for tensor in masks[:4]):
            indices = indices | self._masks(indices, shape, masks)
        if shape.page_size is not None and not self.is_cuda_graph_enabled:
            indices = with_kv_lens(indices, shape.page_size)
        kept = self._keep(indices, tokens, non_blocking)
        kept.pop("mask_indptr", None)  # which follows from the lengths
        kept["batch_invariant"] = self._batch_invariant or forbids_splits
        kept["padded_mask"] = self.is_cuda_graph_enabled
        # Layers share a schedule, unless buffers may change beneath it.
        self._schedules: dict[tuple[bool, int], AttentionPlan] = {}
        if not self.is_cuda_graph_enabled and not kept.keys() & {"mask", "block_indices"}:
            self._schedules[scoring.causal, scoring.window_left] = plan_attention(
                kept["kv_indptr"].diff() if shape.page_size is None else kept["kv_lens"],
                num_tokens=tokens, num_heads=shape.num_qo_heads, num_kv_heads=shape.num_kv_heads,
                head_dim=shape.head_dim_qk, value_dim=shape.head_dim_vo, dtype=q_dtype,
                qo_indptr=kept["qo_indptr"], causal=scoring.causal,
                window_left=scoring.window_left, batch_invariant=kept["batch_invariant"],
            )  # fmt: skip
        self._arguments, self._scoring, self._tokens = kept, scoring, tokens
        self._out_dtype, self._needs_scales = out_dtype, use_token_head_sf
        self._planned = {"q_data_type": q_dtype, "kv_data_type": kv_dtype, **shape._asdict()}

    def _planned_arguments(self, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Any]:
        """What the plan gives to our op, once the tensors are seen to fit it."""
        op = f"{self._name}.run"
        if self._planned is None:
            raise RuntimeError(f"{op}: call plan first")
        found = q.dtype, k.dtype, q.shape[-2], k.shape[-2], q.shape[-1], width_of(v), k.shape[-3]
        for (name, planned), value in zip(self._planned.items(), found, strict=True):
            if planned not in (None, value):
                raise ValueError(f"{op}: the plan has {name}={planned}, but the tensors {value}")
        require_planned_tokens(op, self._tokens, q)
        arguments = self._arguments
        if "last_page_len" in arguments:
            arguments = with_kv_lens(arguments, k.shape[-3])
        schedule = self._schedules.get((self._scoring.causal, self._scoring.window_left))
        return arguments | {"plan": schedule}

    def _run(
        self, attention: Callable[..., Any], q: Tensor, keys: dict[str, Tensor],
        window_left: int | None = None, out: Tensor | None = None,
        kv_cache_sf: PagedCache | None = None, **options: Any,
    ) -> Any:  # fmt: skip
        op = f"{self._name}.run"
        k, v = token_major(op, self._kv_layout, *keys.values())
        options |= self._planned_arguments(q, k, v) | dict(zip(keys, (k, v), strict=True))
        if window_left not in (None, self._scoring.window_left):
            raise ValueError(
                f"{op}: window_left must be the plan's {self._scoring.window_left}, "
                f"got {window_left}"
            )
        if self._needs_scales and kv_cache_sf is None:
            raise ValueError(f"{op}: the plan has use_token_head_sf, so kv_cache_sf must be given")
        if self._backend == "trtllm-gen" and k.dtype in _FP4:  # whose V scales are swizzled
            refuse_unless_none(f"{op} with backend='trtllm-gen'", kv_cache_sf=kv_cache_sf)
        options |= group_scales(op, self._kv_layout, k, kv_cache_sf)
        out = new_output(q, width_of(v), self._out_dtype) if out is None else out
        scoring = self._scoring._replace(causal=False) if "mask" in options else self._scoring
        return attend(op, attention, q, scoring, out=out, **options)

    def _run_paged(self, q: Tensor, cache: PagedCache, **options: Any) -> Any:
        k, v = split_cache(f"{self._name}.run", "paged_kv_cache", self._kv_layout, cache)
        return self._run(paged_attention, q, {"k_cache": k, "v_cache": v}, **options)


def require_planned_tokens(op: str, tokens: int, q: Tensor) -> None:
    if len(q) != tokens:
        raise ValueError(f"{op}: the plan has {tokens} query tokens, but the tensors {len(q)}")


def with_kv_lens(indices: dict[str, Any], page_size: int) -> dict[str, Any]:
    """In place of `last_page_len`."""
    indices = dict(indices)
    last_page_len = indices.pop("last_page_len")
    return indices | {"kv_lens": lengths_in_keys(indices["kv_indptr"], last_page_len, page_size)}


def _listed_pages(op: str, block_tables: Tensor, indptr: Tensor, count: int) -> Tensor:
    """The table's rows end to end, each as long as `indptr` says."""
    if block_tables.dim() != 2 or len(block_tables) < len(indptr) - 1:
        raise ValueError(
            f"{op}: block_tables must have a row for each of {len(indptr) - 1} requests, "
            f"got shape {list(block_tables.shape)}"
        )
    indptr = indptr.to(block_tables.device)
    request = request_of_each_token(indptr, count)
    entry = torch.arange(count, device=indptr.device) - indptr[request]
    return entries(block_tables, request, entry).int()


def paged_indices(
    op: str, qo_indptr: Tensor, indptr: Tensor, pages: Tensor, last_page_len: Tensor,
    page_size: int, seq_lens: Tensor | None = None, block_tables: Tensor | None = None,
) -> dict[str, Tensor]:  # fmt: skip
    """`seq_lens` overrules `last_page_len`, and `block_tables` overrules `pages`. `qo_indptr` gives
    the batch: the others may go on after it."""
    batch = len(qo_indptr) - 1
    name, lens = ("last_page_len", last_page_len) if seq_lens is None else ("seq_lens", seq_lens)
    for each, count in {name: lens.numel(), "indptr": len(indptr) - 1}.items():
        if count < batch:
            raise ValueError(
                f"{op}: {each} must have an entry for each of {batch} requests, got {count}"
            )
    indptr, lens = indptr[: batch + 1], lens.flatten()[:batch].to(indptr.device)
    if seq_lens is not None:
        lens = lens.int() - (indptr.diff() - 1) * page_size
    if block_tables is not None:
        pages = _listed_pages(op, block_tables, indptr, len(pages))
    return {"qo_indptr": qo_indptr, "kv_indptr": indptr, "page_table": pages, "last_page_len": lens}
