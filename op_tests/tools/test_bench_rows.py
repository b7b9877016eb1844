"""The benchmark's checks and reports, on small shapes. Nothing is timed."""

import json
import math
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from aiter_like import cli
from aiter_like.bench import harness, workloads
from aiter_like.bench.harness import Peer, Row, Workload
from aiter_like.testing.attention import bench as attention
from aiter_like.testing.indexer import bench as indexer
from aiter_like.testing.mla import bench as mla
from aiter_like.testing.sparse import bench as sparse

gqa = partial(attention.attention, heads=4, kv_heads=2)
SMALL = {
    "mixed fp8": partial(gqa, [70, 9, 90], [1, 2, 40], fp8="all"),
    "window and sinks": partial(gqa, [70, 50], None, window_left=15, has_sinks=True),
    "ragged": partial(gqa, [40, 50], [30, 10], page_size=None),
    "encoder": partial(gqa, [40, 50], None, page_size=None, causal=False),
    "accuracy": partial(attention.accuracy, "real", 1, 500),
    "mla fp8": partial(mla.mla, [70, 9], 16, 2, cache="fp8", q="fp8"),
    "mla fused": partial(mla.mla, [70], 16, cache="fused", q="fused"),
    "sparse": partial(sparse.sparse, "flashmla_v32", 1, 8, 2, 256),
    "indexer": partial(indexer.indexer, 2, 70, 2),
    "ragged indexer": partial(indexer.indexer, 1, 70, 30, ragged=True),
}


@pytest.mark.parametrize("name", SMALL)
def test_a_rows_error_tells_a_right_result_from_a_wrong_one(name, device):
    load = SMALL[name]()
    load.check()
    result = load.run()
    assert load.error_of(result) < min(load.peer_error_limit, 0.05)
    assert load.error_of(result * 1.1) > 0.05


@pytest.mark.host
@pytest.mark.parametrize(("head_dim", "is_peer"), [(96, False), (128, True)])
def test_flashinfer_is_a_peer_only_at_head_sizes_that_it_takes(head_dim, is_peer):
    """Its refusal would cost the report the whole row."""
    assert ("flashinfer" in [p.name for p in gqa([70], head_dim=head_dim).peers]) == is_peer


@pytest.mark.host
def test_a_sample_has_the_long_request_and_the_short_ones():
    q_lens = [1] * 128 + [2048]
    tokens, requests, later = workloads.sample(q_lens, "cpu")
    assert {0, 128 + 2047} < set(tokens.tolist())
    assert (tokens < 128).sum() >= 7 <= (tokens > 128).sum()
    assert torch.equal(requests, tokens.clamp(max=128))
    assert torch.equal(later, torch.where(tokens < 128, 0, 128 + 2047 - tokens))


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs `bench --json` on some rows, whose work returns its own error and time."""
    empty = {"format": 1, "device": {"name": "none"}, "versions": {}, "rows": []}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(harness, "empty_report", lambda: empty)
    monkeypatch.setattr(harness, "_leave_room", lambda: None)
    monkeypatch.setattr(harness, "floor_us", lambda *_: 1.0)
    monkeypatch.setattr(harness, "fastest", lambda ways: min(ways, key=lambda w: ways[w]()[1]))

    def run(rows, *options):
        monkeypatch.setattr(harness, "rows_of", lambda _: rows)
        monkeypatch.setattr(sys, "argv", ["aiter-like", "bench", "mla", "--json", *options])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        out, err = capsys.readouterr()
        return {row["name"]: row for row in json.loads(out)["rows"]}, stopped.value.code, err

    return run


def row(name, peer_error, limit=0.05):
    settings = {"slow": lambda: (0.0, 9.0), "quick": lambda: (peer_error, 7.0)}
    load = Workload(
        lambda: (0.01, 5.0), lambda: None, 1, 1, peers=(Peer("other", "torch", lambda: settings),),
        timer=lambda work: work()[1], error_of=lambda result: result[0], peer_error_limit=limit,
    )  # fmt: skip
    return Row(name, lambda: load)


@pytest.mark.host
def test_a_peers_time_and_error_are_those_of_its_fastest_setting(bench):
    rows, status, _ = bench([row("near", 0.02), row("unlimited", math.nan, math.inf)])
    assert status == 0
    assert rows["near"]["peers_us"] == {"other": 7.0}
    assert rows["near"]["peer_settings"] == {"other": "quick"}
    assert (rows["near"]["error"], rows["near"]["peer_errors"]) == (0.01, {"other": 0.02})
    assert rows["unlimited"]["peer_errors"] == {"other": None}


@pytest.mark.host
@pytest.mark.parametrize("error", [0.06, math.nan])
def test_a_wrong_peer_fails_its_row_and_loses_no_other(bench, error):
    rows, status, message = bench([row("first", 0.02), row("wrong", error), row("last", 0.02)])
    assert list(rows) == ["first", "last"]
    assert status.endswith("left out: wrong")
    assert "other does not match the reference" in message


@pytest.mark.host
def test_a_row_is_reported_under_the_name_that_chose_it(bench):
    rows = [replace(row("short", 0.02), alias="long")]
    for patterns, name in {"*": "short", "short": "short", "lo*": "long"}.items():
        assert list(bench(rows, "--rows", patterns)[0]) == [name]
