"""The installed wheel, run by an ordinary user from folders with awkward names."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import pytest

from aiter_like.jit import toolchain
from aiter_like.jit.build import build, object_path
from aiter_like.jit.recipe import CSRC, Recipe, families
from aiter_like.jit.target import Target

pytestmark = pytest.mark.host

ROOT = Path(__file__).parents[2]
SIMULATED = Target("gfx942", simulated=True)
AWKWARD = "it's a $HOME; `x` (é) #1"
RIGHT = "off by 0.0"

# Root runs the package as nobody, who may still read: Python itself may lie in root's home.
AS_NOBODY = (
    *("--reuid=65534", "--regid=65534", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
)
AS_USER = [shutil.which("setpriv") or "setpriv", *AS_NOBODY] if os.geteuid() == 0 else []


def python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)


def install(source, site):
    options = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"
    python("-m", "pip", "install", *options, "--target", site, source)
    return site


def set_modes(folder, mode):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(mode)


@pytest.fixture(scope="module")
def place():
    """Unlike pytest's own temporary folders, this one is open to other users."""
    with tempfile.TemporaryDirectory(prefix="aiter like ") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture(scope="module")
def distributions(place):
    """The sdist, and the wheel that is built from it. setuptools works inside the source tree, so
    each of pytest's workers has a copy."""
    local = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, place / "source", ignore=local)
    python("-m", "build", "--no-isolation", "--outdir", place / "dist", source)
    return next(place.glob("dist/*.tar.gz")), next(place.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def site(place, distributions):
    set_modes(install(distributions[1], place / "site packages"), 0o555)
    return place / "site packages"


class User:
    """Has no GPU, a read-only home and installation, and a cache with no module in it."""

    def __init__(self, folder, site, planted_sources):
        self.folder, self.home, self.cache = folder, folder / "home", folder / f"cache {AWKWARD}"
        self.sources = Path(shutil.copytree(planted_sources, folder / f"sources {AWKWARD}"))
        self.home.mkdir(mode=0o555)
        (self.cache / "objects").mkdir(parents=True)
        for path in (folder, self.cache, self.cache / "objects"):
            path.chmod(0o777)
        self.environment = {
            **{name: os.environ[name] for name in ("PATH", "CXX") if name in os.environ},
            **{"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""},
            **{"HOME": self.home, "TMPDIR": self.home, "AITER_LIKE_CACHE_DIR": self.cache},
            "PYTHONPATH": os.pathsep.join([str(site), *(p for p in sys.path if is_elsewhere(p))]),
        }

    def borrow_objects(self, recipe, but):
        """Saves compiling, for each test, what is not being tested."""
        build(recipe)
        for unit in recipe.units:
            if unit.source != but:
                cached = object_path(unit, toolchain.Toolchain.find(SIMULATED))
                shutil.copy(cached, self.cache / "objects")

    def start(self, *arguments, preexec_fn=None, **changes):
        environment = {**self.environment, **changes}
        return subprocess.Popen(
            [*AS_USER, sys.executable, *arguments],
            env={name: value for name, value in environment.items() if value is not None},
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=preexec_fn,
        )

    def start_op(self, *defines, **changes):
        return self.start(self.sources / "run.py", "0", *defines, **changes)

    def start_cli(self, *arguments, **changes):
        return self.start("-m", "aiter_like", *arguments, **changes)

    def leftovers(self):
        return [*self.cache.glob("modules/*"), *self.cache.glob("work/*")]


def is_elsewhere(path):
    return Path(path).resolve() not in (ROOT, ROOT / "op_tests")


@pytest.fixture
def user(place, site, planted_sources):
    user = User(Path(tempfile.mkdtemp(dir=place)), site, planted_sources)
    user.borrow_objects(Recipe("planted", SIMULATED, (), planted_sources), but="hip/planted.hip")
    return user


def finish(process, status=0):
    out, errors = process.communicate(timeout=600)
    assert process.returncode == status, errors
    return out.strip(), errors


def test_the_distributions_are_small_and_whole(distributions):
    assert all(path.stat().st_size < 2e6 for path in distributions)
    with zipfile.ZipFile(distributions[1]) as wheel:
        names = set(wheel.namelist())
    sources = {f"aiter_like/csrc/{p.relative_to(CSRC)}" for p in CSRC.rglob("*") if p.is_file()}
    code = {str(path.relative_to(ROOT)) for path in (ROOT / "aiter_like").rglob("*.py")}
    assert sources | code | {"aiter_like/py.typed"} <= names
    assert any(name.endswith("licenses/LICENSE") for name in names)


# As vLLM finds and loads its plug-ins, which must not cost it the import of the package.
FIND_PLUGIN = """
import importlib.metadata, sys
(entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="aiter_like")
print(entry.load().__wrapped__.__code__.co_filename, "aiter_like" in sys.modules)
"""


def test_the_wheel_and_a_git_url_give_the_demo_and_the_plugin(user, site, distributions):
    shutil.unpack_archive(distributions[0], user.folder / "unpacked")
    (clone,) = (user.folder / "unpacked").iterdir()
    git = "git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], ["commit", "--message=Everything"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    from_git = install(f"git+{clone.as_uri()}", user.folder / "from git")
    user.borrow_objects(Recipe("cache", SIMULATED), but="hip/cache.hip")

    for installed in (site, from_git):
        path = user.environment["PYTHONPATH"].replace(str(site), str(installed))
        out, notice = finish(user.start(installed / "bin" / "aiter-like", "demo", PYTHONPATH=path))
        assert "gfx942, simulated on the CPU" in out
        assert ("compiling cache" in notice) == (installed == site)
        found, _ = finish(user.start("-c", FIND_PLUGIN, PYTHONPATH=path))
        assert found == f"{installed / 'aiter_like_vllm.py'} False"
    assert list(user.home.iterdir()) == []


def test_help_and_configuration_need_no_gpu_compiler_or_cache(user, site):
    bare = {"PATH": "", "CXX": None, "AITER_LIKE_CACHE_DIR": None}
    assert "selftest" in finish(user.start_cli("--help", **bare))[0]
    report = json.loads(finish(user.start_cli("show-config", "--json", **bare))[0])
    assert report["folders"]["sources"] == str(site / "aiter_like" / "csrc")
    assert "install g++" in report["compilers"]["host"]
    assert report["gpus"] == {}
    assert report["modules"]["built"].startswith("0 of ")


def test_the_key_follows_contents_and_not_timestamps(user):
    header = user.sources / "include" / "planted_kernels.h"
    out, notice = finish(user.start_op())
    assert out == RIGHT
    assert notice.count("\n") == 1
    assert notice.startswith("aiter_like: compiling planted-gfx942-simulated ... done in ")

    header.touch()
    (user.folder / "alias++").symlink_to(toolchain.host_compiler()[0])
    assert finish(user.start_op(CXX=user.folder / "alias++")) == (RIGHT, "")

    header.write_text(header.read_text().replace("kOffset = 0", "kOffset = 5"))
    os.utime(header, (0, 0))
    assert finish(user.start_op())[0] == "off by 5.0"


def test_eight_processes_race_on_one_cache(user):
    racers = [user.start_op(f"VARIANT={i % 3}") for i in range(8)]
    assert [finish(racer)[0] for racer in racers] == [RIGHT] * 8
    assert [path.suffix for path in user.leftovers()] == [".so"] * 3


def test_a_waiter_builds_for_itself_when_the_builder_is_killed(user):
    stalling, real = user.folder / "stalling", toolchain.host_compiler()[0]
    stalling.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && exec {real} "$@"\n: >stalled\nsleep 600'
    )
    stalling.chmod(0o755)
    builder = user.start_op(CXX=stalling)
    try:
        while not (stalled := list(user.cache.glob("work/*/stalled"))):
            assert builder.poll() is None, builder.communicate()
            time.sleep(0.05)
        waiter = user.start_op()
        assert waiter.stderr.read(21) == "aiter_like: compiling"

        builder.kill()  # its ninja and its compiler live on

        assert finish(waiter)[0] == RIGHT
        assert not stalled[0].exists()
    finally:
        os.killpg(builder.pid, signal.SIGINT)


def test_an_unwritable_cache_is_named(user):
    _, errors = finish(user.start_cli("demo", AITER_LIKE_CACHE_DIR=None), status=1)
    assert errors.splitlines()[-1].startswith(f"aiter-like: could not build in {user.home}")
    assert "Set AITER_LIKE_CACHE_DIR to a writable folder" in errors


def test_running_out_of_room_leaves_no_module(user):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    _, errors = finish(user.start_op(preexec_fn=limit_files), status=1)
    assert "a writable folder with free space" in errors
    assert user.leftovers() == []

    full = user.folder / "full"  # the same, when it is the compiler that finds the disk full
    real = toolchain.host_compiler()[0]
    full.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exec {real} "$@"\n/bin/echo >/dev/full')
    full.chmod(0o755)
    assert "No space left on device. Set" in finish(user.start_op(CXX=full), status=1)[1]
    assert user.leftovers() == []


def test_a_prebuilt_wheel_runs_every_family_with_no_compiler_and_nowhere_to_write(user):
    python("-m", "aiter_like", "prebuild", "--arch", str(SIMULATED), "--wheel", user.folder)
    prebuilt = install(next(user.folder.glob("*.whl")), user.folder / "prebuilt")
    path = f"{user.environment['PYTHONPATH']}{os.pathsep}{prebuilt}"
    bare = {"PATH": "", "CXX": None, "AITER_LIKE_CACHE_DIR": None, "PYTHONPATH": path}

    out, _ = finish(user.start_cli("selftest", "--json", **bare))

    report = json.loads(out)
    assert report == json.loads((user.folder / "aiter-like-selftest.json").read_text())
    assert report["finished"]
    assert report["checks"][0]["family"] == "probe"
    assert {check["family"] for check in report["checks"]} == set(families())
