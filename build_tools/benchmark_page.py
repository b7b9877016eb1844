"""Rewrites the figures in docs/benchmarks.md, and docs/speed.png, from its saved report.

    python -m build_tools.benchmark_page

Each block of the page between `<!-- NAME -->` and `<!-- end -->` is made here.
"""

import json
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from aiter_like.bench.harness import rows_of
from aiter_like.bench.plot import draw
from aiter_like.cli.bench import percent, title

Report = dict[str, Any]
Row = dict[str, Any]
Rows = dict[str, Row]

DOCS = Path(__file__).parents[1] / "docs"
_FAMILIES = "attention", "mla", "sparse", "indexer", "step", "plan", "prefix"  # of the first tables
_TIMES = ">aiter_like|Best peer|>Over peer|>Floor"

# A row belongs to the first table and group whose patterns match its name.
_GROUPS = {
    ("accuracy", ""): "accuracy-*",
    ("further", "An fp8 cache with bf16 queries"): "*-fp8cache*",
    ("further", "MLA on the fused op's cache"): "mla-fused-*",
    ("further", "Four-bit and DeepSeek V4.1's caches in MLA"): "*fp4* sparse-v41*",
    ("further", "Masks and biases"): "mask-*",
    ("further", "Heads of 512"): "wide-*",
    ("further", "An NVFP4 cache"): "nvfp4-*",
    ("further", "GQA"): "prefill1* decode-b512-l128 mixed-63+512",
    ("further", "MLA"): "mla-b*-l[0-9]* mla-b32-* sparse5* indexer-b*",
    ("further", "Shared prefixes"): "prefix-*",
    ("further", "A decode step, and planning one"): "step-* plan-*",
    ("fp8", "Decode and speculation"): "decode-fp8* draft4-fp8*",
    ("fp8", "Prefill"): "prefill-fp8*",
    ("fp8", "Mixed batches"): "mixed-fp8*",
    ("fp8", "MLA decode"): "mla-fp8*",
    ("fp8", "DeepSeek's indexer"): "indexer-*",
    ("16-bit", "Decode and speculation"): "decode-* draft*",
    ("16-bit", "Prefill and encoders"): "prefill-* encoder-*",
    ("16-bit", "Mixed batches"): "mixed-*",
    ("16-bit", "MLA decode"): "mla-*",
    ("16-bit", "Sparse MLA"): "sparse-*",
}

# An option, the row that has it, the row that has not, and the most that it should cost.
_COSTS = [
    ("An fp8 cache with bf16 queries", "decode-fp8cache", "decode-b64-l4096", None),
    ("", "prefill-fp8cache", "prefill-paged", 1.15),
    ("", "prefill-fp8cache-chunk", "prefill-chunk", 1.15),
    ("", "prefill-fp8cache-short", "prefill-short", 1.15),
    ("", "mixed-fp8cache-128+2048", "mixed-128+2048", 1.15),
    *(
        (option if heads == 16 else "", f"mla-fused-b128-h{heads}{end}", f"mla-b128-h{heads}", most)
        for option, end, at_16 in (
            ("The fused op's cache, bf16 `q_out`", "", 0.65),
            ("The same, fp8 `q_out` with one scale", "-fp8q", 1.0),
            ("The same, fp8 `q_out` with group scales", "-fp8q-groups", 1.0),
        )
        for heads, most in ((16, at_16), (64, 1.0), (128, 1.05))
    ),
    ("Pages of 16", "prefill-paged", "prefill-ragged", 1.1),
    ("Pages of 1", "prefill-page1", "prefill-ragged", None),
    ("", "mla-b128-l4096-h16-q1-page1", "mla-b128-h16", 1.03),
    ("", "mla-b128-l4096-h128-q1-page1", "mla-b128-h128", 1.03),
    ("An NVFP4 cache", "nvfp4-decode", "decode-fp8cache", 0.75),
    ("The fused op's MXFP4 cache", "mla-mxfp4-b128-h16", "mla-fused-b128-h16", 0.8),
    ("Sparse MLA with 16 heads", "sparse576-b128-h16-q1", "sparse-b128-h64-q1", 0.75),
]

# The other tables, and their families.
_SECTIONS = {
    "experts": ("experts", "routing", "activation"),
    "linear": ("deltanet",),
    "writers": ("cache", "paged", "quantize"),
    "rope": ("rope",),
    "norms": ("norm", "moe"),
    "selection": ("sampling", "topk"),
}

# The other means: a family, and its rows that count.
_MEANS = {
    "The MoE layer, fp8": ("experts", "experts-qwen3-t* experts-deepseek-* experts-mixtral-*"),
    "`gemm_fp8`": ("experts", "gemm-*"),
    "MoE routing": ("routing", "*"),
    "Linear attention": ("deltanet", "gdn-*decode* gdn-*prefill* kda-*"),
    "The fused MLA cache op": ("cache", "fused-*"),
    "Paged appends": ("paged", "paged-*"),
    "RoPE": ("rope", "*"),
    "Norms": ("norm", "*"),
    "Gated activations": ("activation", "*"),
    "Sampling": ("sampling", "*"),
    "Top-k": ("topk", "*"),
    "The MoE all-to-all": ("moe", "*"),
}

_EAGER = {
    "rmsnorm-1x7168": "`rmsnorm`",
    "fused-1x128": "The fused MLA cache op",
    "flash-1": "`reshape_and_cache_flash`",
    "decode-b8-l1024": "`paged_attention`, with a plan",
    "mla-b8-h16": "`mla_attention`, with a plan",
}

_PLOTTED = """
    decode-fp8 draft4-fp8-64/8 prefill-fp8 prefill-fp8-chunk mixed-fp8-128+2048 mla-fp8-b128-h16
    mla-fp8-b128-h128 indexer-decode-b64 indexer-prefill-4096x4096 decode-b8-l1024 decode-b64-l4096
    prefill-ragged prefill-chunk mixed-128+2048 mla-b1-h16 mla-b128-h16 mla-b128-h128
    sparse-b128-h128-q2 sparse-b8-h64-q1 sparse-prefill-h128
    mask-dense experts-deepseek-v3-t128 experts-qwen3-t8192 gdn-decode-256
    gdn-prefill-8x2048 kda-prefill-8x2048
""".split()  # noqa: SIM905


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def group_of(name: str) -> tuple[str, str]:
    for group, patterns in _GROUPS.items():
        if _matches(name, patterns):
            return group
    raise ValueError(f"row {name} is in no group of the page")


def names_in(table: str) -> list[str]:
    """Every row of that table which the benchmark has, whether or not a report has it too."""
    names = (row.name for family in _FAMILIES for row in rows_of(family))
    return [name for name in names if group_of(name)[0] == table]


def _served_rows(report: Report) -> Rows:
    return {row["name"]: row for row in report["rows"] if row["family"] in _FAMILIES}


def _table(heading: str, lines: Iterable[Sequence[object]]) -> str:
    """In `heading`, a column that starts with > holds numbers."""
    columns = heading.split("|")
    rule = "|" + "".join("--:|" if column[:1] == ">" else "---|" for column in columns)
    first, *rest = (
        f"| {' | '.join(map(str, cells))} |" + " |" * (len(columns) - len(cells))
        for cells in ([column.lstrip(">") for column in columns], *lines)
    )
    return "\n".join([first, rule, *rest])


def _bold(text: str, is_miss: bool) -> str:
    return f"**{text}**" if is_miss else text


def _time(us: float) -> str:
    return f"{us:.1f}" if us < 1000 else f"{us:.0f}"


def _ratio(value: float, most: float | None = 1) -> str:
    return _bold(f"{value:.2f}", most is not None and value > most)


def _best_peer(row: Row) -> str:
    return str(min(row["peers_us"], key=row["peers_us"].get))


def _over_peer(row: Row) -> float:
    return float(row["time_us"] / row["peers_us"][_best_peer(row)])


def _times(row: Row) -> list[str]:
    """Ours, the best peer's, their ratio, and the floor."""
    peer = ["", ""]
    if row["peers_us"]:
        name = _best_peer(row)
        shown = name.replace("flashinfer", "FlashInfer")
        peer = [f"{shown} {_time(row['peers_us'][name])}", _ratio(_over_peer(row))]
    return [_time(row["time_us"]), *peer, _time(row["floor_us"])]


def _errors(row: Row) -> list[str]:
    """Ours, and that of the most accurate peer."""
    finite = [error for error in row["peer_errors"].values() if error is not None]
    best = min(finite, default=None)
    ours = _bold(percent(row["error"]), best is not None and row["error"] > 1.1 * best)
    return [ours, percent(best) if row["peer_errors"] else ""]


def _grouped(table: str, rows: Rows) -> str:
    lines: list[Sequence[str]] = []
    has_errors = table in ("fp8", "accuracy")
    for group in (group for group in _GROUPS if group[0] == table):
        members = [row for name, row in rows.items() if group_of(name) == group]
        lines += [[f"*{group[1]}*"]] if members and group[1] else []
        for row in members:
            lines.append(
                [row["name"], row["work"], *_times(row), *(_errors(row) if has_errors else ())]
            )
    return _table(f"Row|Work|{_TIMES}" + "|>Our error|>Peer's error" * has_errors, lines)


def _plain(rows: Iterable[Row]) -> str:
    return _table(f"Row|{_TIMES}", ([row["name"], *_times(row)] for row in rows))


def _summary(groups: dict[str, tuple[list[Row], int]]) -> str:
    """Each group is its timed rows, and how many it should have."""
    lines = []
    for label, (rows, count) in groups.items():
        if compared := [row for row in rows if row["peers_us"]]:
            worst, mean = max(compared, key=_over_peer), geometric_mean(map(_over_peer, compared))
            ratios = _ratio(mean), _ratio(_over_peer(worst))
            lines.append([label, f"{len(compared)} of {count}", *ratios, worst["name"]])
    return _table("Table|>Rows with a peer|>Geometric mean|>Worst|Worst row", lines)


def _costs(rows: Rows) -> str:
    us = {name: row["time_us"] for name, row in rows.items()}
    lines = [
        [option, name, base, _ratio(us[name] / us[base], most), f"{most:.2f}" if most else ""]
        for option, name, base, most in _COSTS
        if name in us and base in us
    ]
    return _table("Option|Row|Against|>Ratio|>Target", lines)


def _variants(rows: Rows) -> str:
    names = "no plan", "invariant", "packed", "no mask", "unshared"
    lines = [
        [name, _time(row["time_us"]), *(_time(us[n]) if n in us else "" for n in names)]
        for name, row in rows.items()
        if (us := row["variants_us"])
    ]
    heading = "Row|>Time|>No plan|>`batch_invariant`|>Packed mask|>No mask|>No shared prefix"
    return _table(heading, lines)


def _host_times(report: Report) -> str:
    us = {row["name"]: row["host_us"] for row in report["rows"]}
    lines = ([op, name, _time(us[name])] for name, op in _EAGER.items() if name in us)
    return _table("Op|Row|>On the CPU", lines)


def blocks(report: Report) -> dict[str, str]:
    rows = _served_rows(report)
    tables = {table: names_in(table) for table in ("fp8", "16-bit", "further", "accuracy")}
    summary = {
        f"Attention, {table}": ([rows[n] for n in tables[table] if n in rows], len(tables[table]))
        for table in ("fp8", "16-bit")
    }
    for label, (family, patterns) in _MEANS.items():
        counted = [row.name for row in rows_of(family) if _matches(row.name, patterns)]
        summary[label] = [row for row in report["rows"] if row["name"] in counted], len(counted)
    return {
        "run": f"The run: {title(report)}.",
        "summary": _summary(summary),
        **{table: _grouped(table, rows) for table in tables},
        **{
            section: _plain(row for row in report["rows"] if row["family"] in names)
            for section, names in _SECTIONS.items()
        },
        "costs": _costs(rows),
        "variants": _variants(rows),
        "eager": _host_times(report),
    }


def load() -> Report:
    return dict(json.loads((DOCS / "reports" / "current.json").read_bytes()))


def rendered_page() -> str:
    page = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    for name, text in blocks(load()).items():
        start, end = f"<!-- {name} -->\n", "<!-- end -->"
        (block,) = re.findall(f"{start}.*?{end}", page, re.DOTALL)
        page = page.replace(block, f"{start}\n{text}\n\n{end}")
    return page


def main() -> None:
    (DOCS / "benchmarks.md").write_text(rendered_page(), encoding="utf-8")
    report = load()
    rows = {row["name"]: row for row in report["rows"]}
    plotted = [rows[name] for name in _PLOTTED if name in rows and rows[name]["peers_us"]]
    draw(report | {"rows": plotted}, title(report), DOCS / "speed.png")


if __name__ == "__main__":
    main()
