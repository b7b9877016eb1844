"""What the tests of norms, RoPE and cache writers share: awkward layouts, and refusals."""

import pytest
import torch
from hypothesis import strategies as st

import aiter_like
from aiter_like.testing import Guards, assert_same_bits
from aiter_like.testing.paged.cases import map_tensors, tensors_of
from aiter_like.testing.reference import copy_of

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
FP8_TYPES = (OCP, FNUZ, torch.float8_e5m2, torch.float8_e5m2fnuz)
INDEX_TYPES = (torch.int32, torch.int64)


def picker(data):
    """`pick(a, b, ...)` draws one of its arguments. Seeds torch from the example too."""
    torch.manual_seed(data.draw(st.integers(0, 99)))
    return lambda *options: data.draw(st.sampled_from(options))


def between_guards(arguments, margin):
    """Every tensor as a strided view, with `margin` marker elements at both ends of each row."""
    guards = Guards()

    def strided(x):
        if x.numel() == 0:
            return x
        if x.dim() == 1 and x.dtype in INDEX_TYPES:
            return guards.around(x[:, None], [1, 1])[:, 0]
        return guards.around(x, [1] * (x.dim() - 1) + [margin])

    return map_tensors(arguments, strided), guards


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape)


def every_other(x):
    return x.new_empty((*x.shape, 2))[..., 0]


def expanded(x):
    return x[:1].expand_as(x)


def assert_refused(op, arguments, name, spoil, error, message):
    """The error names the op, and nothing is written."""
    before = map_tensors(arguments, copy_of)
    with pytest.raises(error, match=f"^{op.__name__}: .*{message}"):
        op(**{**arguments, name: spoil(arguments.get(name))})
    aiter_like.synchronize()
    for now, then in zip(tensors_of(arguments), tensors_of(before), strict=True):
        assert_same_bits(now, then)


def assert_skipped_with_fault(op, arguments, as_padding, culprit):
    """A bad index raises later, by name; the results are those of `as_padding`, which lacks it."""
    op(**as_padding)
    op(**arguments)
    with pytest.raises(IndexError, match=f"^{op.__name__}: {culprit} "):
        aiter_like.synchronize()
    for ours, theirs in zip(tensors_of(arguments), tensors_of(as_padding), strict=True):
        if ours.dtype not in INDEX_TYPES:
            assert_same_bits(ours, theirs)


def cloned(arguments):
    return map_tensors(arguments, copy_of)
