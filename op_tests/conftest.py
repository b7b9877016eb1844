"""One suite serves every back end: tests take `device`, which is the best one present."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, settings
from ranks import RankPools

import aiter_like
from aiter_like.device import best_device
from build_tools.toolchains import activate

DEVICE = torch.device("cpu") if os.environ.get("AITER_LIKE_TEST_DEVICE") == "cpu" else best_device()

activate()
torch.set_num_threads(1)
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def device():
    return DEVICE


@pytest.fixture(scope="session")
def on_gpu():
    """For large cases, which run at full size on a GPU and scaled down in the simulator."""
    return DEVICE.type == "cuda"


@pytest.fixture(scope="session")
def compile_backend(on_gpu):
    """Inductor on a GPU. On a CPU it would spend minutes on C++ that is not ours."""
    return "inductor" if on_gpu else "aot_eager"


@pytest.fixture
def randn(device):
    return lambda *shape: torch.randn(shape, device=device).bfloat16()


@pytest.fixture
def ints(device):
    return lambda *values: torch.tensor(values, dtype=torch.int32, device=device)


@pytest.fixture(scope="module")
def ranks(device):
    """`ranks(size).run(function)` calls it in that many processes, which form a group."""
    pools = RankPools(device)
    yield pools
    pools.close()


@pytest.fixture
def nccl_group(device, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield dist.group.WORLD
    dist.destroy_process_group()


def _with_more_heads(op):
    """Repeats each query head, until one token's heads no longer fit in a decode tile."""

    def repeated(q, *args, **options):
        k = args[0] if args else options["k" if "k" in options else "k_cache"]
        copies = 16 // (q.shape[1] // k.shape[-2]) + 1
        again = torch.arange(q.shape[1] * copies, device=q.device) // copies
        for name, axis in (("sinks", 0), ("alibi_slopes", 0), ("out", 1)):
            if options.get(name) is not None:
                options[name] = options[name].index_select(axis, again)
        result = op(q[:, again], *args, **options)
        if isinstance(result, tuple):
            return [x[:, ::copies] for x in result]
        return result[:, ::copies]

    return repeated


@pytest.fixture(params=["decode", "invariant", "prefill"])
def batch_invariant(request, monkeypatch):
    """Sends a test's few queries to each kind of kernel of paged and ragged attention."""
    if request.param == "prefill":
        for name in ("paged_attention", "ragged_attention"):
            monkeypatch.setattr(aiter_like, name, _with_more_heads(getattr(aiter_like, name)))
    return request.param == "invariant"


@pytest.fixture(autouse=True)
def _seeded_and_free_of_faults():
    torch.manual_seed(0)
    yield
    aiter_like.synchronize()


@pytest.fixture(autouse=True)
def _memory_for_other_workers():
    """torch would keep a large case's gigabytes, and all of pytest's workers share one GPU."""
    yield
    if torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE.type != "cuda":
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def planted_sources():
    """A small family of its own, with bugs that can be switched on."""
    return Path(__file__).parent / "planted"
