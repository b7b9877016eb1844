"""`aiter-like bench`."""

import json
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from aiter_like.bench import harness
from aiter_like.bench.plot import draw, require_drawable
from aiter_like.cli.options import AsJson, Families, print_json


def bench(
    families: Families = None,
    rows: Annotated[
        str, typer.Option(help="Only rows that match, such as 'fused-*,topk-1x*'.")
    ] = "*",
    peers: Annotated[bool, typer.Option(help="Also time the peers that are installed.")] = True,
    plot: Annotated[Path | None, typer.Option(help="Also draw a .png, .svg or .pdf.")] = None,
    load: Annotated[Path | None, typer.Option(help="Show a saved --json; time nothing.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check each benchmark row against the reference, then time it beside its floor and peers."""
    if plot:
        require_drawable(plot)
    failures: list[str] = []
    report = _saved(load, families, rows) if load else _measured(families, rows, peers, failures)
    if as_json:
        print_json(report)
    else:
        console = Console()
        console.width = max(console.width, 180)
        console.print(table(report))
    if plot and report["rows"]:
        draw(report, title(report), plot)
    if failures:
        raise RuntimeError(f"these rows failed, and are left out: {', '.join(failures)}")


def _matching(aliases: dict[str, str | None], patterns: str) -> dict[str, str]:
    """The rows that match, by name. Each is reported under its alias if only that matches."""
    matched: set[str] = set()
    known = [name for pair in aliases.items() for name in pair if name]
    for pattern in map(str.strip, patterns.split(",")):
        if not (found := [name for name in known if fnmatchcase(name, pattern)]):
            raise ValueError(f"no benchmark row matches {pattern!r}")
        matched.update(found)
    by_alias = {name: alias for name, alias in aliases.items() if alias and alias in matched}
    return by_alias | {name: name for name in aliases if name in matched}


def _measured(
    families: list[str] | None, patterns: str, peers: bool, failures: list[str]
) -> dict[str, Any]:
    """A row that fails joins `failures`, and costs the others nothing."""
    every = [
        (name, row) for name in families or harness.families() for row in harness.rows_of(name)
    ]
    names = _matching({row.name: row.alias for _, row in every}, patterns)
    if not torch.cuda.is_available():
        raise RuntimeError("bench needs a GPU: the simulator's speed says nothing about one")
    report = harness.empty_report()  # a missing extra should fail now, not after the timing
    chosen = [(f, replace(row, name=names[row.name])) for f, row in every if row.name in names]
    progress, results = Console(stderr=True), []
    for family, row in track(
        chosen, "timing", console=progress, transient=True, auto_refresh=False
    ):
        try:
            results.append(harness.measure(family, row, with_peers=peers))
        except Exception as error:
            progress.print(f"{row.name} failed: {error}", markup=False)
            failures.append(row.name)
    return harness.with_rows(report, results)


def _saved(path: Path, families: list[str] | None, patterns: str) -> dict[str, Any]:
    try:
        report = json.loads(path.read_bytes())
        rows = [row for row in report["rows"] if not families or row["family"] in families]
        table(report)
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is not a report from `bench --json`: {error!r}") from error
    names = _matching({row["name"]: row.get("alias") for row in rows}, patterns)
    return {**report, "rows": [r | {"name": names[r["name"]]} for r in rows if r["name"] in names]}


def title(report: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    return f"{report['device']['name']}; {versions}"


def percent(error: float | None) -> str:
    return "not finite" if error is None else f"{100 * error:.2g}%"


def table(report: dict[str, Any]) -> Table:
    shown = Table("row", title=title(report), box=box.MARKDOWN)
    for heading in ("µs", "GB/s", "TFLOP/s", "floor µs", "H100 target", "host µs"):
        shown.add_column(heading, justify="right")
    shown.add_column("peers and variants, µs")
    shown.add_column("error; the peers'")
    for row in report["rows"]:
        time_us = row["time_us"]
        others = {**row["peers_us"], **row["variants_us"]}
        errors = [row.get("error"), *row.get("peer_errors", {}).values()]
        shown.add_row(
            row["name"],
            f"{time_us:.1f}",
            f"{row['bytes'] / time_us / 1e3:.0f}",
            f"{row['flops'] / time_us / 1e6:.0f}" if row["flops"] else "",
            f"{row['floor_us']:.1f}",
            f"{row['h100_target_us']:g}" if row["h100_target_us"] else "",
            f"{row['host_us']:.1f}" if row["host_us"] else "",
            ", ".join(f"{name} {us:.1f}" for name, us in others.items()),
            "; ".join(map(percent, errors)) if errors[0] is not None else "",
        )
    return shown
