"""The engine benchmark's plumbing. Nothing is timed."""

import pytest
from engine import GQA, SETTINGS

from aiter_like.bench import engine, engine_run
from aiter_like.bench.engine_run import Request


def test_late_arrivals_are_served(calls, monkeypatch):
    monkeypatch.setitem(engine_run.MODELS, "dense", engine_run.MODELS["dense"] | GQA)
    monkeypatch.setitem(engine_run.MODELS["dense"], "vocab_size", 2048)
    llm = engine_run.start("dense", "bf16", None, layers=1, **SETTINGS)
    try:
        calls.clear()
        engine_run.serve(llm, [Request(0, 9, 3), Request(1, 5, 2), Request(50, 5, 1)])
        assert engine_run.backend_names(llm) == "AITER_LIKE"
        assert calls["paged_attention"] == 4  # the first two share steps, and none is idle
    finally:
        llm.llm_engine.engine_core.shutdown()


def test_the_table_gives_ours_over_theirs():
    theirs = {"backend": "FLASH_ATTN", "speeds": {"one": 100, "long": 50}}
    rows = engine.compare("dense", "fp8", theirs, {"speeds": {"one": 400, "long": 50}})
    assert [row["ratio"] for row in rows] == [4, 1]
    assert engine.table(rows, "").caption == "geometric mean 2.000"


def test_an_unknown_case_is_refused():
    with pytest.raises(ValueError, match=r"--cases must be among one, .*got 'short'"):
        engine.command(cases="one,short")
