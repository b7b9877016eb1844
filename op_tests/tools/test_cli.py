"""The command line. test_install.py also runs it as an installed program."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from aiter_like import cli
from aiter_like.bench import harness
from aiter_like.jit.build import build
from aiter_like.jit.cache import lock, private_folder
from aiter_like.jit.recipe import CSRC, Recipe
from aiter_like.jit.target import Target

pytestmark = pytest.mark.host


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Returns what a command prints. A failure raises SystemExit with its message."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["aiter-like", *map(str, arguments)])
        try:
            cli.main()
        except SystemExit as stop:
            if stop.code:
                raise
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache that holds floor-gfx942-simulated alone."""
    module = build(Recipe("floor", Target("gfx942", simulated=True)))
    (tmp_path / "cache" / "modules").mkdir(parents=True)
    shutil.copy(module, tmp_path / "cache" / "modules")
    monkeypatch.setenv("AITER_LIKE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_importing_loads_no_gpu_and_no_tool():
    unwanted = {"filelock", "ninja", "pybind11", "platformdirs", "rich", "typer", "torch._dynamo"}
    script = (
        "import sys, torch; before = set(sys.modules); import aiter_like; "
        "assert not torch.cuda.is_initialized(); print(*set(sys.modules) - before)"
    )
    added = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "aiter_like" in added
    assert unwanted.isdisjoint(added)


def test_the_demo_reports_its_back_end_and_error(run):
    lines = dict(line.split(":", 1) for line in run("demo").splitlines())
    assert ("simulated" in lines["back end"]) != torch.cuda.is_available()
    assert float(lines["error"].split()[0]) < 1e-3
    assert ("bandwidth" in lines) == torch.cuda.is_available()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench", "bench needs a GPU"),
        ("bench nope", "no benchmarks for 'nope'"),
        ("bench --rows fused-*,nope", "no benchmark row matches 'nope'"),
        ("bench --plot a.txt", "--plot must end in one of .png"),
        (f"bench --load {shlex.quote(__file__)}", "is not a report from `bench --json`"),
        ("prebuild --arch sm90a,h100", "unsupported GPU architecture 'h100'"),
        ("prebuild --family cache,nope", "no family is named 'nope'; they are .*cache"),
        ("selftest nope", "no family is named 'nope'"),
        ("selftest --report missing/report.json", "No such file or directory"),
        ("list-modules nope", "no module or family is named 'nope'"),
        ("export-compile-commands missing/commands.json", "No such file or directory"),
    ],
)
def test_a_failure_is_one_line(run, monkeypatch, command, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=rf"\Aaiter-like: .*{message}.*\Z"):
        run(*shlex.split(command))


def test_a_module_that_does_not_load_is_one_line(run, monkeypatch):
    def refuse(arguments):
        raise ImportError("version `GLIBCXX_3.4.30' not found")

    monkeypatch.setattr(cli.demo, "fused_arguments", lambda *_, **__: None)
    monkeypatch.setattr(cli.demo, "run_and_check_fused", refuse)
    with pytest.raises(SystemExit, match=r"\Aaiter-like: version `GLIBCXX.*\Z"):
        run("demo")


@pytest.mark.parametrize("name", ["BUILD_ON_IMPORT", "DISABLE_JIT", "PORTABLE", "SIM_SANITIZE"])
def test_a_bad_switch_is_one_line(run, monkeypatch, name):
    monkeypatch.setenv(f"AITER_LIKE_{name}", "perhaps")
    with pytest.raises(SystemExit, match=rf"\Aaiter-like: AITER_LIKE_{name} must be 1 or 0, .*\Z"):
        run("list-modules")


@pytest.mark.parametrize("as_module", [True, False])
def test_a_switch_that_import_reads_gives_no_traceback(monkeypatch, tmp_path, as_module):
    script = tmp_path / "aiter-like"
    script.write_text("from aiter_like.cli import main; main()")
    monkeypatch.setenv("AITER_LIKE_BUILD_ON_IMPORT", "perhaps")
    monkeypatch.setenv("PYTHONPATH", str(Path(cli.__file__).parents[2]), prepend=":")
    program = ["-m", "aiter_like"] if as_module else [script]
    done = subprocess.run(
        [sys.executable, *program, "list-modules"], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert done.stderr.endswith("AITER_LIKE_BUILD_ON_IMPORT must be 1 or 0, got 'perhaps'\n")


def test_show_config_reports_a_bad_setting_and_carries_on(run, monkeypatch):
    monkeypatch.setenv("AITER_LIKE_DISABLE_JIT", "perhaps")
    monkeypatch.setattr("aiter_like.jit.catalog.prebuilt_folders", list)  # or it is never read
    out = run("show-config")
    assert "AITER_LIKE_DISABLE_JIT must be 1 or 0, got 'perhaps'" in out
    assert str(torch.__version__) in out


def test_modules_are_listed_with_their_status(run, cache):
    def names(*arguments):
        modules = json.loads(run(*arguments, "--arch", "gfx942-simulated", "--json"))
        return [module["name"] for module in modules]

    floor, everything = "floor-gfx942-simulated", names("list-modules")
    assert names("list-modules", "floor") == names("list-modules", floor) == [floor]
    assert names("module-status", "--filter", "compiled") == [floor]
    assert names("module-status", "--filter", "aot") == []
    assert names("module-status", "--filter", "jit") == everything
    assert "portable/floor.cu" in run("list-modules", "floor", "--arch", "gfx950")
    detailed = run("module-status", "--detailed", "--arch", "gfx942-simulated")
    assert str(next(cache.glob("modules/*"))) in detailed
    assert detailed.endswith(f"0 prebuilt, 1 cached, {len(everything) - 1} not built\n")


def test_the_check_for_missing_modules_fails_if_it_lists_any(run, cache, capsys, monkeypatch):
    check = "module-status", "--filter", "not-compiled", "--arch", "gfx942-simulated"
    everything = {
        module["name"] for module in json.loads(run("list-modules", *check[3:], "--json"))
    }
    message = f"aiter-like: {len(everything) - 1} of {len(everything)} modules are not built"
    with pytest.raises(SystemExit, match=message):
        run(*check, "--json")
    missing = {module["name"] for module in json.loads(capsys.readouterr().out)}
    assert everything - missing == {"floor-gfx942-simulated"}

    floor = Recipe("floor", Target("gfx942", simulated=True))
    monkeypatch.setattr(cli.modules, "default_modules", lambda targets: [floor])
    assert run(*check) == "0 prebuilt, 1 cached, 0 not built\n"


def test_clear_cache_deletes_only_what_we_built(run, cache):
    name = next(cache.glob("modules/*")).stem
    with lock(name), private_folder(name) as work:
        shutil.copytree(work, f"{work}.copy")
    Path(f"{work}.copy").rename(work)  # as a killed builder leaves it
    mine = ["notes", "modules/mine.so", "objects/a.o", "work/thesis/draft", "locks/door.lock"]
    for path in [*mine, f"objects/floor-{'0' * 24}.o"]:
        (cache / path).parent.mkdir(exist_ok=True)
        (cache / path).touch()

    assert run("clear-cache").startswith("deleted 1 module")

    assert {str(p.relative_to(cache)) for p in cache.rglob("*") if p.is_file()} == set(mine)
    assert not work.exists()


def test_compile_commands_cover_every_source_and_run(run):
    run("export-compile-commands", "ignored.json", "-o", "chosen.json")
    assert not Path("ignored.json").exists()
    entries = {Path(entry["file"]): entry for entry in json.loads(Path("chosen.json").read_text())}
    assert set(entries) == {p for p in CSRC.rglob("*") if p.suffix in (".cpp", ".cu", ".hip")}
    for source in ("cuda/topk.cu", "hip/topk.hip"):
        command = [*shlex.split(entries[CSRC / source]["command"]), "-fsyntax-only"]
        subprocess.run(command, cwd=entries[CSRC / source]["directory"], check=True)


def test_selftest_names_a_wrong_assumption_and_goes_on(run, monkeypatch):
    monkeypatch.setattr(
        "aiter_like.testing.probe.selftest.cast", lambda x, dtype: (x * 2).to(dtype)
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("AITER_LIKE_SIM_ARCH", "gfx942")
    with pytest.raises(SystemExit, match=r"1 of \d+ checks failed; attach report.json"):
        run("selftest", "floor", "probe", "--report", "report.json")
    checks = json.loads(Path("report.json").read_text())["checks"]
    (failed,) = (check for check in checks if check["error"])
    assert failed["check"].startswith("fp8 is written as torch.float8_e4m3fnuz")
    assert "lanes are wrong. Lane " in failed["error"]
    assert checks[-1]["family"] == "floor"


def test_benchmark_rows_have_distinct_names():
    names = [row.name for family in harness.families() for row in harness.rows_of(family)]
    assert len(set(names)) == len(names) > 0


def test_a_wrong_result_is_never_timed():
    def check():
        raise AssertionError("off by one")

    row = harness.Row("wrong", lambda: harness.Workload(pytest.fail, check, 1, 1))
    with pytest.raises(RuntimeError, match="wrong does not match the reference: off by one"):
        harness.measure("cache", row, with_peers=False)


def test_a_saved_report_is_shown_whole_and_drawn(run):
    saved = Path(__file__).parents[2] / "docs/reports/current.json"
    assert json.loads(run("bench", "--load", saved, "--json")) == json.loads(saved.read_text())
    shown = run("bench", "--load", saved, "--rows", "fused-1x128", "--plot", "speed.svg")
    assert shown.count("fused-") == 1
    assert "fused-1x128" in Path("speed.svg").read_text()


@pytest.mark.gpu
def test_bench_writes_json(run):
    report = json.loads(run("bench", "cache", "--rows", "fused-128x128", "--no-peers", "--json"))
    assert report["format"] == 1
    assert report["device"]["compute_units"] > 0
    (row,) = report["rows"]
    assert row["name"] == "fused-128x128"
    assert {"time_us", "floor_us", "bytes", "peers_us"} <= set(row)
