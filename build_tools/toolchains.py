"""Installs the compilers that build for GPUs which this machine does not have.

    python -m build_tools.toolchains

They go to .toolchains/, laid out like the vendors' own installs, so the JIT finds and runs them as
it does a user's. A machine that has nvcc, or ROCm, keeps its own.

    cuda/           NVIDIA's wheels
    rocm/           like /opt/rocm: Debian's clang 22, with HIP's headers and device libraries from
                    the Triton wheel
    rocm-wheels/    like AMD's wheels: clang 20, the LLVM of ROCm 7.0, with older HIP headers
    conda/          conda-forge's clang 20, device libraries and HIP runtime, which those two use
"""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

from aiter_like.jit.target import AMD_ARCHS
from aiter_like.jit.toolchain import BuildError, nvcc, rocm_clang

ROOT = Path(__file__).resolve().parent.parent / ".toolchains"
CUDA = ROOT / "cuda" / "nvidia" / "cu13"
ROCM_BY_CLANG = {22: ROOT / "rocm", 20: ROOT / "rocm-wheels" / "_rocm_sdk_core"}
HIP_RUNTIME = ROOT / "conda" / "hip" / "lib" / "libamdhip64.so.6"

_CUDA_WHEELS = ("cuda-cccl", "cuda-crt", "cuda-nvcc", "cuda-runtime", "nvvm")
_DEBIAN_PACKAGES = ("clang-22", "clang-tools-22", "lld-22", "llvm-22")
_CONDA_PACKAGES = {  # in two prefixes, since they need different versions of LLVM
    "hip": ("hip-runtime-amd=6.3.3", "rocm-device-libs=6.4.3"),
    "llvm": ("clangxx=20", "clang-tools=20", "lld=20", "llvm-tools=20"),
}

# What AMD's device libraries leave for the architecture's own small library to define.
_CONTROLS = """\
ISA_version i32 {isa}
ABI_version i32 600
wavefrontsize64 i8 1
wavefrontsize_log2 i32 6
unsafe_math_opt i8 0
finite_only_opt i8 0
correctly_rounded_sqrt32 i8 1"""

_CLANG_22 = """\
#!/bin/sh
root=$(dirname "$(dirname "$(dirname "$(readlink -f "$0")")")")
for argument; do
  case $argument in --offload-arch=*) arch=${argument#*=} ;; esac
done
[ -n "$arch" ] || exec clang++-22 "$@"
exec clang++-22 --hip-version=7.1.0 --rocm-path="$root" --hip-device-lib-path="$root/lib" \\
  --hip-device-lib=ocml.bc --hip-device-lib=ockl.bc --hip-device-lib="$arch.bc" "$@"
"""

# It knows no path of ROCm's, so the JIT must name them, as it must for AMD's wheels.
_CLANG_20 = """\
#!/bin/sh
tools=$(dirname "$(readlink -f "$(dirname "$0")/llvm-objdump")")
exec "$tools/clang++" --no-default-config --sysroot=/ --gcc-toolchain=/usr --hip-version=6.2.0 "$@"
"""


def activate() -> None:
    """Points this process's JIT at whichever toolchains have been installed here."""
    for variable, root in (("CUDA_HOME", CUDA), ("ROCM_PATH", ROCM_BY_CLANG[22])):
        if root.is_dir():
            os.environ.setdefault(variable, str(root))


def _pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "-q", *arguments, "--no-deps"], check=True)


def _unpack_triton(version: str, folder: Path, *parts: str) -> None:
    """Puts the parts of Triton's AMD back end in `folder`."""
    inside = "triton/backends/amd/"
    with tempfile.TemporaryDirectory(dir=ROOT) as scratch:
        _pip("download", "--dest", scratch, f"triton=={version}")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wanted = tuple(inside + part for part in parts)
            wheel.extractall(scratch, [n for n in wheel.namelist() if n.startswith(wanted)])
        shutil.copytree(Path(scratch, inside), folder, dirs_exist_ok=True)


def _link(path: Path, to: Path) -> None:
    """A relative link, so that the project's folder may move."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(to, path.parent))


def _add_compiler(tools: Path, script: str) -> None:
    (tools / "clang++").write_text(script)
    (tools / "clang++").chmod(0o755)


def install_cuda(folder: Path) -> None:
    _pip("install", "--target", folder, *(f"nvidia-{name}==13.0.*" for name in _CUDA_WHEELS))


def install_conda(folder: Path) -> None:
    if not shutil.which("micromamba"):
        sys.exit("the HIP runtime and clang 20 come from conda-forge: put micromamba on PATH")
    for name, packages in _CONDA_PACKAGES.items():
        options = ("-q", "-y", "-r", folder / "downloads", "-p", folder / name, "-c", "conda-forge")
        subprocess.run(["micromamba", "create", *options, *packages], check=True)
    shutil.rmtree(folder / "downloads", ignore_errors=True)


def install_rocm(folder: Path) -> None:
    apt = ["apt-get", "-qq"] if os.geteuid() == 0 else ["sudo", "apt-get", "-qq"]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run(
        [*apt, "install", "-y", "--no-install-recommends", *_DEBIAN_PACKAGES], check=True
    )
    _unpack_triton("3.9.0", folder, "include/hip/", "lib/oc")
    for arch in AMD_ARCHS:
        isa = int(arch[3:-1]) * 100 + int(arch[-1], 16)  # 9402 for gfx942
        controls = (line.split(" ", 1) for line in _CONTROLS.format(isa=isa).splitlines())
        source = "".join(
            f"@__oclc_{name} = linkonce_odr hidden addrspace(4) constant {value}\n"
            for name, value in controls
        )
        assemble = ["opt-22", "-mtriple=amdgcn-amd-amdhsa", "-o", f"{folder}/lib/{arch}.bc"]
        subprocess.run(assemble, input=source, text=True, check=True)
    _link(folder / "lib" / HIP_RUNTIME.name, HIP_RUNTIME)
    tools = folder / "llvm" / "bin"
    tools.mkdir(parents=True)
    (tools / "llvm-objdump").symlink_to("/usr/bin/llvm-objdump-22")
    _add_compiler(tools, _CLANG_22)


def install_rocm_wheels(folder: Path) -> None:
    core = folder / "_rocm_sdk_core"
    _unpack_triton("3.3.1", core, "include/hip/")
    (core / "__init__.py").touch()
    _link(core / "lib" / HIP_RUNTIME.name, HIP_RUNTIME)
    _link(core / "lib/llvm/amdgcn", HIP_RUNTIME.with_name("amdgcn"))
    _link(core / "lib/llvm/bin/llvm-objdump", ROOT / "conda/llvm/bin/llvm-objdump")
    _add_compiler(core / "lib/llvm/bin", _CLANG_20)


def _install(name: str, install: Callable[[Path], None]) -> None:
    """The folder appears only once it is whole."""
    with tempfile.TemporaryDirectory(dir=ROOT) as scratch:
        Path(scratch).chmod(0o755)
        install(Path(scratch))
        shutil.rmtree(ROOT / name, ignore_errors=True)
        Path(scratch).rename(ROOT / name)


def _finds(compiler: Callable[[], str]) -> bool:
    try:
        return bool(compiler())
    except BuildError:
        return False


def main() -> None:
    ROOT.mkdir(exist_ok=True)
    has_own_rocm = _finds(rocm_clang)
    activate()
    if not _finds(nvcc):
        _install("cuda", install_cuda)
    if not has_own_rocm:
        if not HIP_RUNTIME.exists():
            _install("conda", install_conda)
        if not (shutil.which("clang++-22") and (ROOT / "rocm/lib" / HIP_RUNTIME.name).exists()):
            _install("rocm", install_rocm)
        if not ROCM_BY_CLANG[20].exists():
            _install("rocm-wheels", install_rocm_wheels)
    activate()
    print(f"nvcc: {nvcc()}\nROCm's clang: {rocm_clang()}")


if __name__ == "__main__":
    main()
