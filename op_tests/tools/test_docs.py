"""The manual's examples work, its links lead somewhere, and it leaves nothing out."""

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


def test_the_api_page_names_everything_public():
    named = re.findall(r"`(\w+)[`(]", (ROOT / "docs/api.md").read_text())
    assert set(aiter_like.__all__) - set(named) == set()


def test_every_variable_and_command_is_documented():
    code = "".join(path.read_text() for path in (ROOT / "aiter_like").rglob("*.py"))
    variables, commands = ((ROOT / "docs" / n).read_text() for n in ("environment.md", "cli.md"))
    assert {name for name in re.findall(r"AITER_LIKE_\w+", code) if name not in variables} == set()
    assert [n for n in typer.main.get_command(app).commands if f"| `{n}" not in commands] == []
