"""What torch.compile and torch's other tracers make of an op's writes."""

import pytest
import torch
from torch._inductor.compile_fx import compile_fx
from torch._inductor.utils import run_and_get_code
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import aiter_like
from aiter_like.testing import assert_same_bits

BF16 = torch.bfloat16
LAYERS = 3


@pytest.fixture(autouse=True)
def _compiled_afresh(tmp_path_factory, monkeypatch):
    """torch's cache on disk does not notice a change to our tracing."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    torch.compiler.reset()


def like_an_engine(graph, inputs):
    """As vLLM does: its own call of Inductor, with the older functionalisation."""
    return compile_fx(graph, inputs, config_patches={"enable_auto_functionalized_v2": False})


def write_latent(row, slots, cache):
    aiter_like.concat_and_cache_mla(row[:, :32], row[:, 32:], cache, slots, "auto", None)


def write_pair(row, slots, k_cache, v_cache):
    k, v = row[:, None].chunk(2, -1)
    aiter_like.reshape_and_cache_flash(k, v, k_cache, v_cache, slots, "auto", None, None)


LATENT, PAIR = (LAYERS, 2, 4, 64), (LAYERS, 2, 2, 4, 1, 32)
STEPS = {  # the cache's shape, the step, and the step's last arguments for a layer
    "layer": (LATENT, lambda r, s, c, i: write_latent(r, s, c[i]), lambda c, i: (c, i)),
    "bytes": (
        LATENT,
        lambda r, s, c, i: write_latent(r, s, c[i].view(BF16)),
        lambda c, i: (c.view(torch.uint8), i),
    ),
    "view_of_view": (LATENT, lambda r, s, c: write_latent(r, s, c[1:]), lambda c, i: (c[2 - i],)),
    "unbind": (PAIR, lambda r, s, c: write_pair(r, s, *c.unbind(0)), lambda c, i: (c[i],)),
    "interleaved_inputs": (PAIR, write_pair, lambda c, i: c[i].unbind(1)),
}


@pytest.mark.parametrize(
    ("name", "dynamic", "backend", "mode"),
    [
        ("layer", None, "inductor", torch.no_grad),
        ("layer", None, like_an_engine, torch.inference_mode),
        ("bytes", None, "inductor", torch.no_grad),
        ("view_of_view", None, "inductor", torch.inference_mode),
        ("unbind", True, "inductor", torch.enable_grad),
        ("unbind", True, "aot_eager", torch.no_grad),
        ("unbind", True, like_an_engine, torch.inference_mode),
        ("interleaved_inputs", None, "inductor", torch.no_grad),
    ],
)
def test_each_layer_is_written_in_its_place_with_no_copy(device, name, dynamic, backend, mode):
    shape, step, arguments = STEPS[name]
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend=backend)
    with mode():
        cache, expected = (torch.zeros(shape, dtype=BF16, device=device) for _ in range(2))
        slots = torch.tensor([3], device=device)
        rows = torch.randn(LAYERS, 1, 64, device=device).to(BF16)

        def run():
            for layer, row in enumerate(rows):
                compiled(row.clone(), slots, *arguments(cache, layer))
                step(row, slots, *arguments(expected, layer))

        _, programs = run_and_get_code(run)
    assert expected.flatten(1).count_nonzero(1).tolist() == [64] * LAYERS
    assert_same_bits(cache, expected)
    assert programs or backend == "aot_eager"
    assert not any("_fused_" in program for program in programs), "Inductor made a kernel to copy"


def test_views_of_a_result_are_written_and_then_read(device, compile_backend):
    def step(x, weight, positions, at):
        qkv = (x * 2).unflatten(1, (4, 2, 32))
        q, k = qkv[:, at], qkv[:, at + 1]
        aiter_like.rmsnorm(q, weight, out=q)
        aiter_like.apply_rope_pos_ids_inplace(q, k, positions)
        return qkv.flatten(1) * 2

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=compile_backend)
    x, weight = (torch.randn(size, device=device).to(BF16) for size in ((5, 256), 32))
    positions = torch.arange(5, device=device)
    for at in (2, 1):
        assert_same_bits(compiled(x, weight, positions, at), step(x, weight, positions, at))


@pytest.fixture
def norm_arguments(device):
    return [torch.randn(size, device=device).to(BF16) for size in ((3, 64), 64)]


def norm(x, weight):
    return aiter_like.rmsnorm(x, weight)


@pytest.mark.parametrize(
    "trace",
    [
        lambda *args: make_fx(norm)(*args),
        lambda *args: make_fx(norm, tracing_mode="symbolic")(*args),
        lambda *args: make_fx(norm, pre_dispatch=True)(*args),
    ],
    ids=["real", "symbolic", "pre_dispatch"],
)
def test_make_fx_records_the_op(norm_arguments, trace):
    graph = trace(*map(torch.zeros_like, norm_arguments))
    assert "aiter_like.rmsnorm" in graph.code
    assert_same_bits(graph(*norm_arguments), norm(*norm_arguments))


@pytest.mark.parametrize("strict", [False, True])
def test_export_records_the_op(norm_arguments, strict):
    class Norm(torch.nn.Module):
        def forward(self, x, weight):
            out = torch.zeros_like(x)
            aiter_like.rmsnorm(x[1:], weight, out=out[1:])
            return out

    program = torch.export.export(Norm(), tuple(norm_arguments), strict=strict)
    for form in (program, program.run_decompositions()):
        assert_same_bits(form.module()(*norm_arguments), Norm()(*norm_arguments))


def test_fake_tensors_get_a_result_of_the_right_shape(norm_arguments):
    with FakeTensorMode() as mode:
        assert norm(*map(mode.from_tensor, norm_arguments)).shape == (3, 64)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torch_jit_trace_is_refused(norm_arguments):
    with pytest.raises(RuntimeError, match=r"rmsnorm: torch\.jit\.trace cannot record it"):
        torch.jit.trace(norm, tuple(norm_arguments))


def test_forward_mode_ad_is_refused(norm_arguments):
    x, *rest = norm_arguments
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=r"rmsnorm: .* forward-mode AD"):
        norm(forward_ad.make_dual(x, torch.ones_like(x)), *rest)
