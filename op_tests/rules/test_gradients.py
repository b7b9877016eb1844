"""There is no backward pass, and autograd must never give a gradient as if there were."""

import pytest
import torch
from torch.nn import Parameter

import aiter_like
from aiter_like.compat.flash_attn.cute import flash_attn_varlen_func
from aiter_like.testing import assert_same_bits


def refused(op):
    return pytest.raises(RuntimeError, match=f"{op} is an inference op: it has no backward pass")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_writing_a_tensor_that_autograd_saved_is_noticed(randn, mode):
    w, x, residual, weight = Parameter(randn(2, 64)), randn(2, 64), randn(2, 64), randn(64)
    loss = (w * x).sum()
    with mode():
        aiter_like.fused_add_rmsnorm(x[:1], residual[:1], weight)
    assert (x._version, residual._version, weight._version) == (1, 1, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_parameter_serves_forward_and_backward_raises(randn, compile_backend, compiled):
    def layer(x, weight):
        return aiter_like.rmsnorm(x, weight) + weight

    x, weight = randn(2, 64), Parameter(randn(64))
    torch.compiler.reset()
    run = torch.compile(layer, fullgraph=True, backend=compile_backend) if compiled else layer
    out = run(x, weight)
    assert_same_bits(out.detach(), layer(x, weight.detach()))
    with refused("rmsnorm"):
        torch.autograd.grad(out.sum(), weight)


def test_a_backward_pass_that_avoids_the_op_is_right(randn):
    x, weight = randn(2, 64), Parameter(randn(64))
    loss = (x[0] * weight).sum()
    aiter_like.rmsnorm(x, weight)
    loss.backward()
    assert_same_bits(weight.grad, x[0])


def test_a_backward_pass_through_an_adapter_raises(randn, device):
    q, k, v = (randn(4, 2, 64).requires_grad_() for _ in range(3))
    bounds = torch.tensor([0, 4], dtype=torch.int32, device=device)
    out, _ = flash_attn_varlen_func(q, k, v, cu_seqlens_q=bounds, cu_seqlens_k=bounds)
    with refused("attention"):
        (out + q).sum().backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_split_views_and_a_cache_are_written_outside_no_grad(randn, device, compiled):
    weight, x, slots = Parameter(randn(6, 64)), randn(3, 6, 64), torch.arange(3, device=device)

    def step():
        cache = x.new_zeros(2, 1, 4, 2, 64)
        q, k, v = (x * weight).split(2, 1)
        aiter_like.apply_rope_pos_ids_inplace(q, k, slots)
        aiter_like.reshape_and_cache_flash(k, v, *cache.unbind(0), slots, "auto", None, None)
        return q + k, cache

    with torch.no_grad():
        expected = step()
    torch.compiler.reset()
    run = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    q, cache = run()
    assert_same_bits(q.detach(), expected[0])
    assert_same_bits(cache.detach(), expected[1])
    for result in range(2):
        with refused("(reshape_and_cache_flash|apply_rope_pos_ids_inplace)"):
            run()[result].sum().backward()


def test_a_parameter_is_written_only_under_no_grad(randn):
    x, weight = Parameter(randn(2, 64)), randn(64)
    before = x.detach().clone()
    with pytest.raises(RuntimeError, match="rmsnorm: cannot write a leaf tensor that requires"):
        aiter_like.rmsnorm(x, weight, out=x)
    assert_same_bits(x.detach(), before)
    with torch.no_grad():
        aiter_like.rmsnorm(x, weight, out=x)
    assert_same_bits(x.detach(), aiter_like.rmsnorm(before, weight))


def test_a_tensor_from_inference_mode_is_written_outside_it(randn):
    x, weight = randn(2, 64), Parameter(randn(64))
    with torch.inference_mode():
        out, expected = torch.empty_like(x), aiter_like.rmsnorm(x, weight)
    assert_same_bits(aiter_like.rmsnorm(x, weight, out=out), expected)
