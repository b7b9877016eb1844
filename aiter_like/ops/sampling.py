"""Sampling without sorting. docs/ops/sampling.md has the rules that these ops share. In short:

probs, logits: [rows, vocabulary], fp32, bf16 or fp16; rows may be strided.
top_k, top_p, min_p, temperature: a number, or a tensor with an entry for each of those rows. Tokens
    that tie at a boundary are all kept.
indices: [outputs], int32 or int64: the row that each output is drawn from. The tokens have its
    dtype, or int32 without it.
generator, seed, offset: the torch generator supplies the seed, unless `seed` does. Each of `seed`
    and `offset` is an int or an integer tensor, with one entry or with one for each output.
deterministic: accepted for FlashInfer's sake. One seed always gives the same tokens.
check_nan: raise ValueError if the input holds NaN. This alone waits for the device.
return_valid: also return a bool for each output, false where the row had no mass and gave token 0.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling

from aiter_like.jit.decorator import compile_ops
from aiter_like.ops.topk import shape_of_rows


def _sampler(op: str) -> Callable[..., None]:
    """The native sampler, under the name that its errors should give."""

    def from_probs(
        probs: Tensor, indices: Tensor | None, top_k: Tensor | None, top_k_value: int,
        top_p: Tensor | None, top_p_value: float, min_p: Tensor | None, min_p_value: float,
        is_joint: bool, seed: Tensor | None, seed_value: int, offset: Tensor | None,
        offset_value: int, tokens: Tensor, valid: Tensor | None,
    ) -> None: ...  # fmt: skip

    def from_logits(
        logits: Tensor, indices: Tensor | None, top_k: Tensor | None, top_k_value: int,
        top_p: Tensor | None, top_p_value: float, min_p: Tensor | None, min_p_value: float,
        is_joint: bool, seed: Tensor | None, seed_value: int, offset: Tensor | None,
        offset_value: int, tokens: Tensor, valid: Tensor | None,
    ) -> None: ...  # fmt: skip

    source = op.rpartition("_")[2]
    stub: Callable[..., None] = from_probs if source == "probs" else from_logits
    stub.__name__ = op
    written = ("tokens", "valid")
    return compile_ops("sampling", mutates=written, function=f"sample_{source}")(stub)


_SAMPLERS = {
    op: _sampler(op)
    for op in (
        "sampling_from_probs",
        "sampling_from_logits",
        "top_p_sampling_from_probs",
        "top_k_sampling_from_probs",
        "min_p_sampling_from_probs",
        "top_k_top_p_sampling_from_probs",
        "top_k_top_p_sampling_from_logits",
    )
}


def _int_setting(value: Tensor | int) -> tuple[Tensor | None, int]:
    return (value, 0) if isinstance(value, Tensor) else (None, value)


def _float_setting(value: Tensor | float) -> tuple[Tensor | None, float]:
    return (value.float(), 0.0) if isinstance(value, Tensor) else (None, value)


def _signed(bits: int) -> int:
    return bits - (1 << 64) if bits >= 1 << 63 else bits


def _bits_setting(value: Tensor | int) -> tuple[Tensor | None, int]:
    """64 bits, signed or not, as int64."""
    if isinstance(value, Tensor):
        return value.view(torch.int64) if value.dtype == torch.uint64 else value, 0
    return None, _signed(value) if isinstance(value, int) else value


def _random_state(
    op: str,
    like: Tensor,
    generator: Generator | None,
    seed: Tensor | int | None,
    offset: Tensor | int | None,
) -> tuple[Tensor | None, int, Tensor | None, int]:
    if seed is not None:
        return (*_bits_setting(seed), *_bits_setting(0 if offset is None else offset))
    if offset is not None:
        raise ValueError(f"{op}: offset needs a seed")
    if not like.is_cuda or is_compiling() or torch.cuda.is_current_stream_capturing():
        # Drawn on the device, so that each replay of a graph draws another.
        drawn = torch.randint((1 << 63) - 1, (1,), generator=generator, device=like.device)
        return drawn, 0, None, 0
    # That would cost a launch. Take one value of the generator's own Philox counter instead, which
    # torch counts in 32-bit words.
    if generator is None:
        generator = torch.cuda.default_generators[like.get_device()]
    elif generator.device.type != "cuda":
        raise ValueError(f"{op}: generator must be on a GPU, got {generator.device}")
    words = generator.get_offset()
    generator.set_offset(words + 4)
    return None, _signed(generator.initial_seed()), None, words // 4


def _new_tokens(like: Tensor, rows: int, indices: Tensor | None) -> Tensor:
    if isinstance(indices, Tensor):
        return like.new_empty(indices.shape, dtype=indices.dtype)
    return like.new_empty(rows, dtype=torch.int32)


def _sample(
    op: str,
    scores: Tensor,
    indices: Tensor | None,
    generator: Generator | None,
    check_nan: bool,
    seed: Tensor | int | None,
    offset: Tensor | int | None,
    return_valid: bool = False,
    *,
    top_k: Tensor | int = 0,
    top_p: Tensor | float = 1.0,
    min_p: Tensor | float = 0.0,
    order: str = "top_k_first",
) -> Any:
    name = "probs" if op.endswith("probs") else "logits"
    rows, _ = shape_of_rows(op, name, scores, "rows", "vocabulary")
    if order not in ("top_k_first", "joint"):
        raise ValueError(
            f"{op}: filter_apply_order must be 'top_k_first' or 'joint', got {order!r}"
        )
    if check_nan and scores.isnan().any():
        raise ValueError(f"{op}: {name} must not hold NaN")
    random = _random_state(op, scores, generator, seed, offset)
    tokens = _new_tokens(scores, rows, indices)
    valid = torch.empty_like(tokens, dtype=torch.bool) if return_valid else None
    _SAMPLERS[op](
        scores, indices, *_int_setting(top_k), *_float_setting(top_p), *_float_setting(min_p),
        order == "joint", *random, tokens, valid,
    )  # fmt: skip
    return (tokens, valid) if return_valid else tokens


def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
) -> Any:
    """Draws a token from each row, in proportion to its probability."""
    return _sample(
        "sampling_from_probs", probs, indices, generator, check_nan, seed, offset, return_valid,
    )  # fmt: skip


def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
) -> Tensor:
    """Draws a token from the softmax of each row."""
    return _sample("sampling_from_logits", logits, indices, generator, check_nan, seed, offset)


def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
) -> Any:
    """Draws among the tokens for which the strictly larger ones sum to less than `top_p`."""
    return _sample(
        "top_p_sampling_from_probs", probs, indices, generator, check_nan, seed, offset,
        return_valid, top_p=top_p,
    )  # fmt: skip


def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
) -> Any:
    """Draws among the tokens with fewer than `top_k` strictly larger ones; 0 or less keeps all."""
    return _sample(
        "top_k_sampling_from_probs", probs, indices, generator, check_nan, seed, offset,
        return_valid, top_k=top_k,
    )  # fmt: skip


def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: Tensor | float,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
) -> Any:
    """Draws among the tokens with at least `min_p` times the largest probability."""
    return _sample(
        "min_p_sampling_from_probs", probs, indices, generator, check_nan, seed, offset,
        return_valid, min_p=min_p,
    )  # fmt: skip


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
) -> Any:
    """Draws among the tokens that pass both filters.

    filter_apply_order: "top_k_first" renormalises what top-k keeps before it applies top-p;
        "joint" applies both to the row as it is.
    """
    return _sample(
        "top_k_top_p_sampling_from_probs", probs, indices, generator, check_nan, seed, offset,
        return_valid, top_k=top_k, top_p=top_p, order=filter_apply_order,
    )  # fmt: skip


def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
) -> Tensor:
    """`top_k_top_p_sampling_from_probs` on the softmax of each row, which is never written out."""
    return _sample(
        "top_k_top_p_sampling_from_logits", logits, indices, generator, check_nan, seed, offset,
        top_k=top_k, top_p=top_p, order=filter_apply_order,
    )  # fmt: skip


@compile_ops("sampling", mutates=("out",))
def _sampling_from_uniforms(
    probs: Tensor,
    uniforms: Tensor,
    indices: Tensor | None,
    top_p: Tensor | None,
    top_p_value: float,
    has_top_p: bool,
    out: Tensor,
) -> None: ...


def sampling_from_uniforms(
    probs: Tensor,
    uniforms: Tensor,
    indices: Tensor | None = None,
    *,
    top_p: Tensor | float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Draws with the caller's random numbers. Each row is taken as shares of its own sum.

    A draw is the first token at which the running sum exceeds u, or else the last with any
    probability. With `top_p`, a draw stands if the larger tokens sum to q < top_p. If not, the next
    round draws among those with u * q. The last round's draw always stands.

    uniforms: fp32 in [0, 1]: [outputs], or [rounds, outputs] with `top_p`.
    out: [outputs], int32 or int64.
    """
    rows, _ = shape_of_rows("sampling_from_uniforms", "probs", probs, "rows", "vocabulary")
    if out is None:
        out = _new_tokens(probs, rows, indices)
    _sampling_from_uniforms(
        probs, uniforms, indices, *_float_setting(1.0 if top_p is None else top_p),
        top_p is not None, out,
    )  # fmt: skip
    return out


_rewrites = compile_ops("sampling", mutates=("out",))


@_rewrites
def _softmax(
    logits: Tensor,
    temperature: Tensor | None,
    temperature_value: float,
    out: Tensor,
) -> None: ...


@_rewrites
def _top_p_renorm_probs(
    probs: Tensor, top_p: Tensor | None, top_p_value: float, out: Tensor
) -> None: ...


@_rewrites
def _top_k_renorm_probs(
    probs: Tensor, top_k: Tensor | None, top_k_value: int, out: Tensor
) -> None: ...


@_rewrites
def _top_k_mask_logits(
    logits: Tensor, top_k: Tensor | None, top_k_value: int, out: Tensor
) -> None: ...


def _new_rows(op: str, name: str, scores: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return scores.new_empty(*shape_of_rows(op, name, scores, "rows", "vocabulary"), dtype=dtype)


def softmax(
    logits: Tensor, temperature: Tensor | float | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """The softmax of `logits / temperature`, in fp32. At 0, the largest logits share the mass.

    enable_pdl: accepted for FlashInfer's sake. Launches overlap wherever the GPU allows it.
    """
    out = _new_rows("softmax", "logits", logits, torch.float32)
    _softmax(logits, *_float_setting(1.0 if temperature is None else temperature), out)
    return out


def top_p_renorm_probs(
    probs: Tensor, top_p: Tensor | float, is_deterministic: bool = False
) -> Tensor:
    """Zeroes the tokens that top-p drops and rescales the rest to sum to 1, in fp32.

    is_deterministic: accepted for FlashInfer's sake; it always holds.
    """
    out = _new_rows("top_p_renorm_probs", "probs", probs, torch.float32)
    _top_p_renorm_probs(probs, *_float_setting(top_p), out)
    return out


def top_k_renorm_probs(probs: Tensor, top_k: Tensor | int) -> Tensor:
    """Zeroes the tokens that top-k drops and rescales the rest to sum to 1, in the same dtype."""
    out = _new_rows("top_k_renorm_probs", "probs", probs)
    _top_k_renorm_probs(probs, *_int_setting(top_k), out)
    return out


def top_k_mask_logits(logits: Tensor, top_k: Tensor | int) -> Tensor:
    """A copy of `logits` with -inf for the tokens that top-k drops."""
    out = _new_rows("top_k_mask_logits", "logits", logits)
    _top_k_mask_logits(logits, *_int_setting(top_k), out)
    return out


@compile_ops(
    "sampling",
    mutates=(
        "maybe_output_accepted_token_num",
        "maybe_output_emitted_draft_token_num",
        "tokens",
    ),
)
def _chain_speculative_sampling(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor,
    maybe_output_emitted_draft_token_num: Tensor,
    seed: Tensor | None,
    seed_value: int,
    offset: Tensor | None,
    offset_value: int,
    tokens: Tensor,
) -> None: ...


def chain_speculative_sampling(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None = None,
    maybe_output_emitted_draft_token_num: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Verifies draft tokens so that the output follows the target: (tokens, accepted, emitted).

    A draft token passes if u * draft < target. The first that fails is replaced by a draw from
    max(target - draft, 0), and -1 fills the rest. If all pass, the last target row gives one more.

    draft_probs, target_probs: [requests, steps, vocabulary] and [requests, steps + 1, vocabulary].
    draft_token_ids: [requests, steps], int32 or int64. A negative one ends the draft early.
    tokens: [requests, steps + 1], int32.
    emitted: [requests], int32: how many draft tokens stand.
    accepted: that, plus how many of the others pass a fresh test each.
    maybe_output_*: if given, the counts are **added** to these, which are returned.
    """
    op = "chain_speculative_sampling"
    requests, steps, _ = shape_of_rows(
        op, "draft_probs", draft_probs, "requests", "steps", "vocabulary"
    )
    accepted, emitted = (
        draft_probs.new_zeros((requests,), dtype=torch.int32) if counts is None else counts
        for counts in (maybe_output_accepted_token_num, maybe_output_emitted_draft_token_num)
    )
    tokens = draft_probs.new_empty((requests, steps + 1), dtype=torch.int32)
    _chain_speculative_sampling(
        draft_probs, draft_token_ids, target_probs, accepted, emitted,
        *_random_state(op, draft_probs, generator, seed, offset),
        tokens,
    )  # fmt: skip
    return tokens, accepted, emitted
