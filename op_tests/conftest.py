"""One suite serves every back end: tests take `device`, which is the best one present."""

import os
from dataclasses import replace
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


def _with_idle_tokens(op):
    """Adds tokens that belong to no request, until the batch no longer looks like decode."""

    def padded(q, *args, qo_indptr=None, out=None, rope=None, **options):
        tokens = len(q)
        if qo_indptr is None:
            qo_indptr = torch.arange(tokens + 1, device=q.device)
        total = tokens + 17 + ((tokens + 17) % (len(qo_indptr) - 1) == 0)
        again = torch.arange(total, device=q.device) % tokens
        if rope and rope.q_positions is not None:
            rope = replace(rope, q_positions=rope.q_positions[again])
        out = None if out is None else out[again]
        result = op(q[again], *args, qo_indptr=qo_indptr, out=out, rope=rope, **options)
        return [x[:tokens] for x in result] if isinstance(result, tuple) else result[:tokens]

    return padded


@pytest.fixture(params=["decode", "invariant", "prefill"])
def batch_invariant(request, monkeypatch):
    """Sends a test's few queries to each kind of kernel of paged and ragged attention."""
    if request.param == "prefill":
        for name in ("paged_attention", "ragged_attention"):
            monkeypatch.setattr(aiter_like, name, _with_idle_tokens(getattr(aiter_like, name)))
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
