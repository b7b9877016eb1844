"""`aiter-like bench-vllm`: whole models in vLLM, on our back end and on its default one."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Collection
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from aiter_like.bench import engine_run
from aiter_like_vllm import NAME

_CACHES = "bf16", "fp8"


def command(
    models: Annotated[str, typer.Option(help="Any of dense, mla and moe.")] = "dense,mla,moe",
    caches: Annotated[str, typer.Option(help="Any of bf16 and fp8.")] = "bf16,fp8",
    cases: Annotated[
        str, typer.Option(help="Any of one, batch, long and arrivals.")
    ] = "one,batch,long,arrivals",
    layers: Annotated[int | None, typer.Option(min=1, help="Cut each model to so many.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs; the best counts.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time vLLM with dummy weights, on our back end and on its default one."""
    chosen = _names("models", models, engine_run.MODELS), _names("caches", caches, _CACHES)
    shared = {"cases": _names("cases", cases, engine_run.CASES), "layers": layers}
    if not (torch.cuda.is_available() and getattr(find_spec("vllm"), "origin", None)):
        raise RuntimeError("bench-vllm needs a GPU, and vLLM installed beside aiter_like")
    rows, failures = [], []
    for model, cache in product(*chosen):
        job = {"model": model, "cache": cache, "repeats": repeats, **shared}
        try:
            theirs, ours = (_time(job | {"backend": backend}) for backend in (None, NAME))
        except RuntimeError as error:  # it costs the other models nothing
            failures.append(str(error))
        else:
            rows += compare(model, cache, theirs, ours)
    report = {"gpu": torch.cuda.get_device_name(), "vllm": version("vllm"), "layers": layers}
    if as_json:
        print(json.dumps(report | {"rows": rows}, indent=1))
    elif rows:
        Console().print(table(rows, f"Tokens a second in vLLM {report['vllm']}, {report['gpu']}"))
    if failures:
        raise RuntimeError("\n".join(failures))


def _names(option: str, text: str, known: Collection[str]) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"--{option} must be among {', '.join(known)}, got {unknown[0]!r}")
    return names


def _time(job: dict[str, Any]) -> dict[str, Any]:
    name = f"{job['model']} with a {job['cache']} cache on {job['backend'] or 'the default'}"
    print(f"timing {name}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        worker = sys.executable, "-m", engine_run.__name__, json.dumps(job), result
        run = subprocess.run(worker, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if not result.exists():
            raise RuntimeError(f"{name} failed:\n{run.stdout[-4000:]}")
        return dict(json.loads(result.read_text()))


def compare(model: str, cache: str, theirs: dict[str, Any], ours: dict[str, Any]) -> list[Any]:
    return [
        {
            "model": model, "cache": cache, "case": case, "baseline": theirs["backend"],
            "theirs": speed, "ours": ours["speeds"][case], "ratio": ours["speeds"][case] / speed,
        }
        for case, speed in theirs["speeds"].items()
    ]  # fmt: skip


def table(rows: list[Any], title: str) -> Table:
    mean = geometric_mean(row["ratio"] for row in rows)
    shown = Table(*rows[0], title=title, caption=f"geometric mean {mean:.3f}", box=box.SIMPLE)
    for row in rows:
        *names, theirs, ours, ratio = row.values()
        shown.add_row(*names, f"{theirs:,.0f}", f"{ours:,.0f}", f"{ratio:.2f}")
    return shown
