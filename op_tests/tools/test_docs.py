"""The manual's examples work, its links lead somewhere, and it leaves nothing out."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import typer
from ranks import LOOPBACK

import aiter_like
from aiter_like.cli import app
from build_tools import reference

pytestmark = pytest.mark.host

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def name_of(page):
    return str(page.relative_to(ROOT))


each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=name_of)
def test_the_python_examples_run(page, device, tmp_path, monkeypatch):
    """A page's examples run in order, after the start that api.md gives. A C++ block that begins
    with a comment holding its path is written there first. A page that speaks of a process group
    gets one, of a single rank."""
    monkeypatch.chdir(tmp_path)
    for block in blocks(page, "cpp"):
        if path := re.match(r"// (\w[\w/]+\.\w+)\n", block):
            Path(path[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(path[1]).write_text(block)
    names = {"torch": torch, "aiter_like": aiter_like, "__name__": page.stem}
    if needs_group := "process group" in page.read_text():
        for name, value in LOOPBACK.items():
            monkeypatch.setenv(name, value)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.set_default_device(device)
    try:
        for number, block in enumerate(blocks(page, "python"), 1):
            exec(compile(block, f"{page.name}, example {number}", "exec"), names)
    finally:
        torch.set_default_device(None)
        if needs_group:
            dist.destroy_process_group()


@each_page
def test_the_command_lines_parse(page):
    """Most need a GPU or minutes. test_cli.py and test_install.py run each command."""
    commands = typer.main.get_command(app).commands
    for line in re.findall(r"^aiter-like .*", "".join(blocks(page, "(?:sh|bash)")), re.MULTILINE):
        _, name, *arguments = shlex.split(line, comments=True)
        commands[name].make_context(name, arguments)


@each_page
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_source_names_only_pages_that_exist():
    patterns = ("aiter_like/**/*.py", "build_tools/*.py", "examples/*.py", "csrc/**/*.h")
    code = "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    assert [n for n in re.findall(r"docs/[\w/-]+\.md", code) if not (ROOT / n).exists()] == []


def test_the_reference_matches_the_docstrings():
    assert reference.PAGE.read_text() == reference.text(), "run ./run reference"


def test_the_benchmark_table_shows_the_saved_run_and_marks_its_misses():
    rows = json.loads((ROOT / "docs/h100.json").read_text())["rows"]
    lines = (ROOT / "docs/benchmarks.md").read_text().splitlines()
    table = {cells[0]: cells[1:] for cells in (line.strip("| ").split(" | ") for line in lines)}
    for row in (row for row in rows if row["h100_target_us"]):
        time_us, peer, ratio, floor_us, target = table[row["name"]]
        measured = row["time_us"], row["floor_us"]
        assert (float(time_us), float(floor_us)) == pytest.approx(measured, rel=5e-4, abs=0.05)
        best = min(row["peers_us"].values(), default=float("inf"))
        best = min(best, float(peer.split()[1])) if "†" in peer else best
        assert float(ratio.strip("*")) == pytest.approx(row["time_us"] / best, abs=0.005)
        assert ("**" in ratio) == (row["time_us"] > best)
        assert ("**" in target) == (row["time_us"] > 1.03 * row["h100_target_us"])


def test_the_api_page_names_everything_public():
    named = re.findall(r"`(\w+)[`(]", (ROOT / "docs/api.md").read_text())
    assert set(aiter_like.__all__) - set(named) == set()


def test_every_variable_and_command_is_documented():
    code = "".join(path.read_text() for path in (ROOT / "aiter_like").rglob("*.py"))
    variables, commands = ((ROOT / "docs" / n).read_text() for n in ("environment.md", "cli.md"))
    assert {name for name in re.findall(r"AITER_LIKE_\w+", code) if name not in variables} == set()
    assert [n for n in typer.main.get_command(app).commands if f"| `{n}" not in commands] == []
