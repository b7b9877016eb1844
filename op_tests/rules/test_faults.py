"""Who hears of an index that a kernel found past its table."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import aiter_like
from aiter_like.jit import faults

BAD = 99
FAULT = "concat_and_cache_mla: slot_mapping holds a slot past the cache"


@pytest.fixture
def cache(device):
    return torch.zeros(1, 4, 64, dtype=torch.bfloat16, device=device)


@pytest.fixture
def write(cache):
    row, slots = cache.new_ones(1, 64), torch.arange(BAD + 1, device=cache.device)

    def write(slot):
        aiter_like.concat_and_cache_mla(
            row[:, :32], row[:, 32:], cache, slots[slot : slot + 1], "auto", None
        )
        if cache.is_cuda and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()

    return write


@pytest.fixture
def elsewhere():
    """Calls a function in one other thread, which stays alive."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda *call: pool.submit(*call).result()


def test_the_next_call_says_that_it_has_not_run(cache, write):
    write(BAD)
    with pytest.raises(IndexError, match=f"{FAULT}.* call of concat_and_cache_mla has not run"):
        write(0)
    assert not cache.any()


@pytest.mark.quick
def test_a_fault_goes_to_the_thread_that_caused_it(cache, write, elsewhere):
    elsewhere(write, BAD)
    write(0)
    aiter_like.synchronize()
    assert cache[0, 0].all()
    write(BAD)
    with pytest.raises(IndexError, match=FAULT):
        elsewhere(aiter_like.synchronize)
    elsewhere(write, 1)
    with pytest.raises(IndexError, match=FAULT):
        aiter_like.synchronize()


def test_the_fault_of_a_thread_that_ended_goes_to_synchronize(cache, write):
    for slot in (BAD, 0):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(write, slot).result()
    write(1)
    assert cache[0, :2].all()
    with pytest.raises(IndexError, match=f"{FAULT}.* thread that has ended"):
        aiter_like.synchronize()


def test_a_word_is_printed_before_another_thread_gets_it(write, monkeypatch, capsys):
    monkeypatch.setattr(faults, "_unused", type(faults._unused)([faults._unused.pop()]))
    monkeypatch.setattr(faults, "_ended", type(faults._ended)())
    for slot in (BAD, 0):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(write, slot).result()
    assert f"never raised: IndexError: {FAULT}" in capsys.readouterr().err


@pytest.fixture
def replay(cache, write):
    """Replays a bad write that this thread captured. The simulator has no graphs, so there the
    fault is moved to where a graph would leave it."""
    write(3)
    if cache.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            write(BAD)
        return lambda: (graph.replay(), torch.cuda.synchronize())

    def simulated():
        write(BAD)
        own = faults.own_word()
        faults.words[faults.GRAPHS], faults.words[own] = faults.words[own], 0

    faults.note_capture()
    return simulated


def test_a_graph_reports_to_whoever_replays_it_and_synchronizes(replay, elsewhere):
    elsewhere(replay)
    with pytest.raises(IndexError, match=f"{FAULT}.* in a graph's replay"):
        elsewhere(aiter_like.synchronize)


def test_a_graph_stops_a_call_only_in_a_thread_that_captures(cache, write, replay, elsewhere):
    replay()
    with pytest.warns(RuntimeWarning, match="a graph that another thread captured"):
        elsewhere(write, 0)
    assert cache[0, 0].all()
    with pytest.raises(IndexError, match=f"{FAULT}.* in a graph's replay.* has not run"):
        write(1)


@pytest.mark.host
@pytest.mark.parametrize("start", ["work()", "get_context('fork').Process(target=work).start()"])
def test_a_fault_that_is_pending_at_exit_is_printed(device, start):
    script = f"""
import torch, aiter_like
from multiprocessing import get_context
def work():
    cache = torch.zeros(1, 4, 64, dtype=torch.bfloat16, device="{device}")
    row, slots = cache.new_ones(1, 64), torch.tensor([{BAD}], device="{device}")
    aiter_like.concat_and_cache_mla(row[:, :32], row[:, 32:], cache, slots, "auto", None)
{start}
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert f"aiter_like: never raised: IndexError: {FAULT}" in result.stderr
