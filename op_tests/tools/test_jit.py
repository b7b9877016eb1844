"""Building and finding modules. test_install.py has the cases that need several processes."""

import shutil
from pathlib import Path

import pytest
import torch

import aiter_like
from aiter_like.jit import loader, toolchain
from aiter_like.jit.build import build, build_all, module_path, object_path
from aiter_like.jit.catalog import PREBUILT_PACKAGE, default_modules, find_built
from aiter_like.jit.recipe import Recipe
from aiter_like.jit.target import Target, parse_arch, parse_targets, target_for
from aiter_like.jit.toolchain import BuildError, Toolchain

pytestmark = pytest.mark.host

SIMULATED = Target("gfx942", simulated=True)
AWKWARD = "it's a $HOME; `x` (é) #1"


@pytest.fixture
def sources(tmp_path, planted_sources):
    return Path(shutil.copytree(planted_sources, tmp_path / f"sources {AWKWARD}"))


@pytest.fixture
def cache(tmp_path, monkeypatch, planted_sources):
    """A cache with no module. To save time it has the objects that every family shares."""
    recipe = Recipe("planted", SIMULATED, source_dir=planted_sources)
    build(recipe)
    folder = tmp_path / f"cache {AWKWARD}"
    (folder / "objects").mkdir(parents=True)
    for unit in recipe.units:
        if unit.source != "hip/planted.hip":
            shutil.copy(object_path(unit, Toolchain.find(SIMULATED)), folder / "objects")
    monkeypatch.setenv("AITER_LIKE_CACHE_DIR", str(folder))
    monkeypatch.setenv("AITER_LIKE_SIM_ARCH", "gfx942")
    return folder


def test_the_key_covers_flags_and_the_compiler_but_not_its_path(sources, tmp_path, monkeypatch):
    def name(target=SIMULATED, defines=()):
        return module_path(Recipe("planted", target, defines, sources), Toolchain.find(target)).name

    def key(*arguments):
        return tuple(name(*arguments).split("-")[-2:])

    first = key()
    assert len({first, key(Target("gfx950", simulated=True)), key(SIMULATED, ("X",))}) == 3
    (tmp_path / "alias").symlink_to(toolchain.host_compiler()[0])
    monkeypatch.setenv("CXX", str(tmp_path / "alias"))
    assert key() == first
    (tmp_path / "newer").write_text("#!/bin/sh\necho g++ 99.1.0\n")
    (tmp_path / "newer").chmod(0o755)
    monkeypatch.setenv("CXX", str(tmp_path / "newer"))
    assert key() != first


def test_a_truncated_module_is_built_again(sources, cache):
    recipe = Recipe("planted", SIMULATED, source_dir=sources)
    whole = build(recipe).read_bytes()
    find_built(recipe).write_bytes(whole[:-4096])
    assert find_built(recipe) is None
    assert build(recipe).read_bytes() == whole


def test_a_prebuilt_module_is_used_unless_stale_or_truncated(sources, cache, tmp_path, monkeypatch):
    def found():
        return find_built(Recipe("planted", SIMULATED, source_dir=sources))

    built = build(Recipe("planted", SIMULATED, source_dir=sources))
    (tmp_path / PREBUILT_PACKAGE).mkdir()
    prebuilt = built.replace(tmp_path / PREBUILT_PACKAGE / built.name)
    monkeypatch.syspath_prepend(tmp_path)
    assert found() == prebuilt
    for path, spoil in ((prebuilt, slice(-1)), (sources / "include" / "planted.h", slice(1, None))):
        whole = path.read_bytes()
        path.write_bytes(whole[spoil])
        assert found() is None
        path.write_bytes(whole)
    assert found() == prebuilt


def test_without_the_jit_a_cached_module_serves_and_a_missing_one_is_named(
    sources, cache, monkeypatch
):
    recipe = Recipe("planted", SIMULATED, source_dir=sources)
    built = build(recipe)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert find_built(recipe) == built
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("AITER_LIKE_DISABLE_JIT", "1")
    assert find_built(recipe) == built
    with pytest.raises(
        BuildError, match=r"planted-x-gfx942-simulated has not been built.*prebuild"
    ):
        loader.load(Recipe("planted", SIMULATED, ("X",), sources))


@pytest.mark.parametrize(
    ("disable_jit", "advice"), [("0", "Set AITER_LIKE_CACHE_DIR"), ("1", "aiter-like prebuild")]
)
def test_a_cache_that_cannot_be_read_gets_advice(sources, monkeypatch, disable_jit, advice):
    """As in another user's home. Root may read anything, so here the name is too long instead."""
    monkeypatch.setenv("AITER_LIKE_CACHE_DIR", str(sources / ("x" * 300)))
    monkeypatch.setenv("AITER_LIKE_DISABLE_JIT", disable_jit)
    with pytest.raises(BuildError, match=advice):
        loader.load(Recipe("planted", SIMULATED, source_dir=sources))


def test_many_modules_share_their_units_and_one_failure_spares_the_rest(sources, cache):
    with (sources / "hip" / "planted.hip").open("a") as source:
        source.write("#ifdef BROKEN\n#error broken\n#endif\n")
    good, broken = (Recipe("planted", SIMULATED, (name,), sources) for name in ("GOOD=1", "BROKEN"))
    steps = []
    with pytest.raises(BuildError, match=r"(?s)build planted-broken-gfx942-simulated \(.*#error"):
        build_all([broken, good, good], lambda *step: steps.append(step))
    assert steps[-1] == (3, 4)  # of two compilations and two links
    assert find_built(good)


def test_attention_modules_share_one_scheduler_unless_a_define_changes_it():
    def scheduler(family, *defines):
        units = Recipe(family, Target("sm90a"), defines).units
        (key,) = [unit.key for unit in units if unit.source == "portable/scheduler.cu"]
        return key

    assert scheduler("mla") == scheduler("sparse") == scheduler("attention", "AL_KEY_DIM=64")
    assert scheduler("mla") != scheduler("mla", "AL_PROFILE")


def test_the_default_modules_include_the_variants():
    names = set(map(str, default_modules([Target("sm90a")])))
    assert {"cache-sm90a", "mla-al_profile-sm90a"} <= names


@pytest.mark.parametrize("arch", ["sm90a", "gfx942"])
def test_gpu_compilers_take_awkward_paths_as_text(sources, cache, arch):
    try:
        Toolchain.find(Target(arch))
    except BuildError as error:
        pytest.skip(str(error))
    assert build(Recipe("planted", Target(arch), source_dir=sources)).parent == cache / "modules"


def test_a_failed_build_shows_the_error_and_the_command_and_leaves_nothing(sources, cache):
    (sources / "hip" / "planted.hip").write_text("int broken = undeclared_name;\n")
    with pytest.raises(BuildError, match=r"(?s)-c hip/planted\.hip.*undeclared_name"):
        build(Recipe("planted", SIMULATED, source_dir=sources))
    assert [*cache.glob("modules/*"), *cache.glob("work/*")] == []


def test_build_on_import(sources, cache, monkeypatch):
    monkeypatch.setenv("AITER_LIKE_BUILD_ON_IMPORT", "1")
    monkeypatch.setattr("aiter_like.jit.decorator.best_device", lambda: torch.device("cpu"))

    @aiter_like.compile_ops("planted", mutates=("out",), function="planted", source_dir=sources)
    def built_early(x: torch.Tensor, out: torch.Tensor, bug: int) -> None: ...

    assert len(list(cache.glob("modules/planted-*.so"))) == 1


def test_a_stub_has_defaults_and_keywords_eager_or_traced(planted_sources):
    @aiter_like.compile_ops(
        "planted", mutates=("out",), function="planted", source_dir=planted_sources
    )
    def with_keywords(x: torch.Tensor, *, out: torch.Tensor, bug: int = 0) -> None: ...

    x = torch.randn(2, 128)
    expected, *outs = torch.zeros(4, 2, 128).clone()
    with_keywords(x, out=expected, bug=0)
    assert expected.any()
    compiled = torch.compile(with_keywords, backend="aot_eager", fullgraph=True)
    for op, out in zip(
        (with_keywords, compiled, torch.ops.aiter_like.with_keywords), outs, strict=True
    ):
        op(x, out=out)
        assert torch.equal(out, expected)
    with pytest.raises(TypeError, match=r"with_keywords\(\) missing .* 'out'"):
        with_keywords(x)


@pytest.mark.parametrize(
    ("find", "advice"),
    [
        (toolchain.host_compiler, r"install g\+\+"),
        (toolchain.nvcc, r"pip install '.\[cuda\]'.* install the CUDA toolkit"),
        (toolchain.rocm_clang, "install ROCm"),
    ],
)
def test_a_missing_compiler_says_what_to_install(monkeypatch, find, advice):
    for variable in ("CXX", "CUDA_HOME", "ROCM_PATH"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(BuildError, match=advice):
        find()


@pytest.mark.parametrize(
    ("find", "variable", "place"),
    [(toolchain.nvcc, "CUDA_HOME", "bin/nvcc"), (toolchain.rocm_clang, "ROCM_PATH", "bin/hipcc")],
)
def test_compilers_are_found_by_root_then_by_path(tmp_path, monkeypatch, find, variable, place):
    monkeypatch.setenv(variable, str(tmp_path))
    with pytest.raises(BuildError, match=f"{variable} is .* which has no"):
        find()
    (tmp_path / "bin").mkdir()
    (tmp_path / place).touch(mode=0o755)
    assert find() == str(tmp_path / place)
    monkeypatch.delenv(variable)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert find() == str(tmp_path / place)


@pytest.mark.parametrize("cxx", ["{}", "{} -w", "env {} -w"])
def test_nvcc_gets_the_host_compiler_and_not_its_launcher(monkeypatch, cxx):
    compiler = shutil.which("g++") or shutil.which("clang++")
    monkeypatch.setenv("CXX", cxx.format(compiler))
    found = Toolchain(Target("sm90a"), toolchain.host_compiler(), "/cuda/bin/nvcc")
    assert found.link_command()[1:3] == ["-ccbin", compiler]


@pytest.mark.parametrize(
    ("arch", "spellings"),
    [
        ("sm90a", ["SM90", "9.0a", "9.0", "sm_90a", " 90 ", "compute_90"]),
        ("sm100a", ["sm100", "sm100a", "10.0", "sm_100f"]),
        ("sm120", ["12.0", "sm_120a", "12.0f"]),
        ("gfx942", ["GFX942", "gfx942:sramecc+:xnack-"]),
    ],
)
def test_spellings_of_an_architecture(arch, spellings):
    assert {parse_arch(spelling) for spelling in spellings} == {arch}


def test_targets_are_read_as_they_print():
    text = "sm90a,sm90a-portable,gfx950-simulated,sm90a-portable-simulated-sanitized"
    assert ",".join(map(str, parse_targets(text))) == text
    assert parse_targets(" 9.0; GFX942, sm_90,") == [Target("sm90a"), Target("gfx942")]


@pytest.mark.parametrize(
    "text", ["sm89-simulated", "gfx942-portable", "sm80-sanitized", "sm80-simulatedx", "sm80-x"]
)
def test_a_target_that_does_not_exist_is_named(text):
    with pytest.raises(ValueError, match=text):
        parse_targets(text)


@pytest.mark.parametrize("arch", ["sm75", "gfx90a", "h100", ""])
def test_an_unsupported_architecture_is_named(arch):
    with pytest.raises(ValueError, match=f"unsupported GPU architecture '{arch}'; .* sm80"):
        parse_arch(arch)


@pytest.mark.parametrize(
    ("variable", "value"), [("AITER_LIKE_SIM_ARCH", "sm89"), ("AITER_LIKE_SIM_SANITIZE", "maybe")]
)
def test_a_bad_setting_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"{variable} must be .*, got '{value}'"):
        target_for(torch.device("cpu"))
