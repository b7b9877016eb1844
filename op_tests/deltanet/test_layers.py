"""The three ops together, as layers of transformers' models, and under torch.compile."""

import pytest
import torch

from aiter_like.ops.deltanet import causal_conv1d, gated_delta_rule, gated_rmsnorm
from aiter_like.testing import assert_same_bits, relative_error

HIDDEN, DIM, PROMPTS, DECODES = 64, 32, (40, 7), 2


def core(x, g, beta, gate, pools, slots, *, weight, norm, heads, activation, rule, **requests):
    mixed = causal_conv1d(x, weight, pools[0], slots, activation="silu", **requests)
    q, k, v = mixed.unflatten(1, (-1, DIM)).tensor_split([heads, 2 * heads], 1)
    out = gated_delta_rule(
        q, k, v, g, beta, pools[1], slots, normalize_qk=True, sigmoid_beta=True, **rule, **requests
    )
    return gated_rmsnorm(out, gate, *norm, activation=activation)


def qwen3_next():
    models = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    config = models.Qwen3NextConfig(
        hidden_size=HIDDEN, linear_num_key_heads=2, linear_num_value_heads=4,
        linear_key_head_dim=DIM, linear_value_head_dim=DIM,
    )  # fmt: skip
    layer = models.Qwen3NextGatedDeltaNet(config, 0)
    layer.dt_bias.uniform_(-6, -2)

    def ours(hidden, *args, **requests):
        projected = layer.in_proj_qkvz(hidden[None]), layer.in_proj_ba(hidden[None])
        *qkv, z, b, a = (x[0].bfloat16() for x in layer.fix_query_key_value_ordering(*projected))
        out = core(
            torch.cat(qkv, 1).flatten(1), a, b, z, *args, weight=layer.conv1d.weight[:, 0], heads=2,
            norm=(layer.norm.weight, config.rms_norm_eps), activation="silu",
            rule={"a_log": layer.A_log, "dt_bias": layer.dt_bias}, **requests,
        )  # fmt: skip
        return layer.out_proj(out.flatten(1).float())

    return layer, ours


def kimi_linear():
    models = pytest.importorskip("transformers.models.kimi_linear.modeling_kimi_linear")
    config = models.KimiLinearConfig(hidden_size=HIDDEN, linear_num_heads=4, linear_head_dim=DIM)
    layer = models.KimiLinearDeltaAttention(config, 0)
    forget = layer.forget_gate
    forget.dt_bias.uniform_(-6, 0)
    forget.A_log.uniform_(0, 2.8)

    def ours(hidden, *args, **requests):
        x = torch.cat([layer.q_proj(hidden), layer.k_proj(hidden), layer.v_proj(hidden)], 1)
        g = forget.f_b_proj(forget.f_a_proj(hidden)).view(-1, 4, DIM)
        z = layer.g_b_proj(layer.g_a_proj(hidden)).view(-1, 4, DIM)
        out = core(
            x.bfloat16(), g, layer.b_proj(hidden), z.bfloat16(), *args, heads=4,
            weight=layer.conv1d.weight[:, 0], norm=(layer.o_norm.weight, config.rms_norm_eps),
            rule={"a_log": forget.A_log.view(-1), "dt_bias": forget.dt_bias.view(4, DIM)},
            activation="sigmoid", **requests,
        )  # fmt: skip
        return layer.o_proj(out.flatten(1).float())

    return layer, ours


@pytest.mark.parametrize("model", [qwen3_next, kimi_linear])
@torch.no_grad()
def test_prefill_and_decode_match_a_layer_of_transformers(device, model):
    layer, ours = model()
    inputs = [torch.randn(length + DECODES, HIDDEN) for length in PROMPTS]
    expected = [layer(hidden[None])[0] for hidden in inputs]
    layer.to(device)
    with device:
        shapes = (3, layer.conv_dim, 3), (3, 4, DIM, DIM)
        pools, slots = [torch.full(shape, torch.nan) for shape in shapes], torch.tensor([2, 0])
        ends, is_old = torch.tensor([0, *PROMPTS]).cumsum(0), torch.zeros(2, dtype=torch.bool)
    prompts = torch.cat([hidden[:-DECODES] for hidden in inputs]).to(device)
    outputs = ours(prompts, pools, slots, qo_indptr=ends, has_state=is_old).cpu()
    assert relative_error(outputs, torch.cat([out[:-DECODES] for out in expected])) < 1e-2
    for t in range(-DECODES, 0):
        outputs = ours(torch.stack([hidden[t] for hidden in inputs]).to(device), pools, slots).cpu()
        assert relative_error(outputs, torch.stack([out[t] for out in expected])) < 1e-2


def small_core(device):
    with device:
        x, gate = torch.randn(9, 3 * DIM).bfloat16(), torch.randn(9, 1, DIM).bfloat16()
        inputs = x, -torch.rand(9, 1), torch.randn(9, 1), gate
        pools = [torch.randn(2, 3 * DIM, 3), torch.randn(2, 1, DIM, DIM)]
        options = {
            "slots": torch.tensor([1, 0]), "qo_indptr": torch.tensor([0, 1, 9]), "heads": 1,
            "weight": torch.randn(3 * DIM, 4), "norm": (torch.randn(DIM),), "activation": "silu",
            "rule": {},
        }  # fmt: skip
    return inputs, pools, options


def test_compiled_ops_give_the_same_bits(device, compile_backend):
    inputs, pools, options = small_core(device)
    copies = [pool.clone() for pool in pools]
    compiled = torch.compile(core, fullgraph=True, backend=compile_backend)
    assert_same_bits(compiled(*inputs, copies, **options), core(*inputs, pools, **options))
    for copy, pool in zip(copies, pools, strict=True):
        assert_same_bits(copy, pool)


def test_a_backward_pass_is_refused(device):
    inputs, pools, options = small_core(device)
    inputs[0].requires_grad_()
    with pytest.raises(RuntimeError, match="gated_rmsnorm"):
        core(*inputs, pools, **options).sum().backward()
