"""Static estimates for the hot loops on AMD GPUs, as the table in docs/kernels/amd.md.

python -m build_tools.hot_loops
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from aiter_like.jit.catalog import default_modules
from aiter_like.jit.recipe import Recipe
from aiter_like.jit.target import Target
from aiter_like.ops.attention.variants import DEFINES, VALUE_DIMS
from build_tools.machine_code import (
    WIDE_LOAD,
    Instruction,
    cheapest_turn,
    count,
    loads_in_flight,
    parse_kernel,
)
from build_tools.resources import amd_disassembly, kernel_resources
from build_tools.toolchains import activate

_SIMDS, _SIMD_WAVES, _REGISTERS, _LANES = 4, 8, 512, 64
_LATENCY_NS = 1000  # of memory under load. Assumed


@dataclass(frozen=True)
class Unit:
    """One compute unit."""

    memory_rate: float  # bytes a nanosecond
    clock: float  # GHz
    lds_rate: int  # bytes a cycle
    mfma_hold: int  # cycles of an MFMA in which its SIMD issues no other vector instruction
    transcendental: int  # cycles


UNITS = {
    "gfx942": Unit(5300 / 304, 2.1, 128, 4, 16),
    "gfx950": Unit(8000 / 256, 2.4, 256, 8, 8),
}


@dataclass(frozen=True)
class Loop:
    """What the busiest wave does in one turn, and how many bytes its block moves in memory."""

    title: str
    family: str
    kernel: str  # a pattern for its name
    waves: int
    loads: int  # of 16 bytes a lane, unless `load` names another instruction
    memory_bytes: int  # 0 if many blocks share the keys, which then come from L2
    work: dict[str, int]  # other instructions, as for `cheapest_turn`
    last_wave: dict[str, int] | None = None  # its work, if it has a job of its own
    defines: tuple[str, ...] = ()
    inner_lap: dict[str, int] | None = None  # the work of an inner loop that goes round once more
    load: str = WIDE_LOAD


# What marks each way to dequantise a pair of fp8 values, on gfx942 and on gfx950.
_DEQUANTIZING: dict[int, dict[str, tuple[str, ...]]] = {
    1: {", fp8": ("v_cvt_pk_f32_fp8", "v_perm"), ", fp8, any scale": ("v_pk_fma_f32", "v_perm")},
    2: {", fp8": ("v_cvt_scalef32",), ", fp8, any scale": ("v_pk_mul_f32",)},
}


def _products(depth: int, speedup: int) -> dict[str, int]:
    """`depth` is that of all the 16 x 16 products."""
    return {"v_mfma": depth // 16 // speedup}


def _attention_loops(speedup: int) -> Iterator[Loop]:
    def products(dim: int, writes: int) -> dict[str, int]:
        """16 and 32 rows take as many instructions, of different sizes."""
        return _products(4 * dim, speedup) | {"ds_write_b128": writes}

    portable = r"PortableGqa<(?!.*[Ff]p8)Policy<bf16, .*?>, "
    yield Loop("GQA decode", "attention", portable + "1,", 1, 16, 32 * 512, products(128, 16))
    for dim, keys in ((128, 32 * speedup), (192, 32 * speedup), (64, 64)):
        title = "GQA prefill" + f", heads of {dim}" * (dim != 128)
        loads, defines = -(-keys * dim // 4096) * 2, DEFINES[torch.bfloat16, dim]
        mfmas = keys * (dim + VALUE_DIMS[dim]) // 256 // speedup
        work = {"v_mfma": mfmas, "v_exp": keys // 2, "ds_write": loads}
        # The kernel for masks has kInvariant, which gives its features an eighth digit.
        kernel = r"CdnaPrefillPingPong<(?!.*fp8)(?!.*\d{8}u)"
        yield Loop(title, "attention", kernel, 8, loads, 0, work, defines=defines)
    kernel = portable + "4,"
    work, defines = products(256, 8) | {"ds_bpermute": 5}, DEFINES[torch.bfloat16, 256]
    yield Loop("GQA prefill, heads of 256", "attention", kernel, 4, 8, 0, work, defines=defines)
    work = products(128, 4) | {"ds_bpermute": 5}
    yield Loop("GQA prefill, portable", "attention", portable + "8,", 8, 4, 0, work)


def _mla_loops(speedup: int) -> Iterator[Loop]:
    for title, family, kernel, waves, depth, tiles in (
        ("MLA, 16 heads", "mla", "PortableMla<(?!.*Fp8)Policy<bf16", 4, 576, 1),
        ("MLA, 64 heads", "mla", "CdnaMlaM64<(?!.*Fp8)Policy<bf16", 8, 1088, speedup),
        ("sparse MLA, 64 heads", "sparse", "CdnaMlaM64<(?!.*Fp8)Policy<bf16", 8, 1088, speedup),
    ):
        keys = 32 * tiles
        runs = keys // waves  # of the latent; RoPE is one more
        # Naming the values' transposes keeps the turn from taking both copies of the scoring.
        values = {"ds_read_b64_tr": 4 * waves} if speedup == 2 else {"v_perm": 8 * waves + 4}
        tile = _products(depth, speedup) | values
        loop = partial(Loop, family=family, kernel=kernel, waves=waves)
        if is_portable := kernel.startswith("Portable"):  # it finds its rows in every turn
            work = tile | {"ds_write_b128": runs + 1, "v_mad_u64": 8, "v_mul_lo_u32": 1}
        else:  # two of the writes are a tile's scores
            work = tile | {"ds_write_b128": runs + 3}
            loop = partial(loop, inner_lap=tile if tiles == 2 else None)
        yield loop(title, loads=runs + 1, memory_bytes=keys * 1152, work=work)
        scales = runs // 2
        for suffix, each_pair in _DEQUANTIZING[speedup].items():
            more = {name: work.get(name, 0) + 4 * runs for name in each_pair}
            if is_portable:
                more |= {"global_load_ubyte": scales, "v_mad_u64": 12 + runs}
            elif suffix == ", fp8":  # e8m0 is decoded, and its range checked
                more |= {"global_load_ubyte": scales, "v_max_u32": scales + 1, "v_min3?_u32": 1}
            else:  # gfx950 needs no check of their range
                more |= {"global_load_dword$": scales, "v_min3?_u32": 2 - speedup}
            yield loop(title + suffix, loads=scales + 1, memory_bytes=keys * 656, work=work | more)


def _fp8_query_loops(speedup: int) -> Iterator[Loop]:
    """Q K is in fp8, and the values are widened to fp16."""
    widen = "v_cvt_pk_f32_fp8" if speedup == 1 else "v_cvt_scalef32_pk_f16_fp8"

    def mfmas(keys: int, dim: int, value_dim: int) -> int:
        return keys * dim // 512 // speedup**2 + keys * value_dim // 256 // speedup

    work = {"v_mfma": 8 + 16 // speedup, widen: 32, "ds_write_b128": 8}
    yield Loop("GQA decode, fp8 queries", "attention", "PortableGqa<.*Fp8", 1, 8, 32 * 256, work)
    prefill = "GQA prefill, fp8 queries"
    for dim, keys in ((128, 32 * speedup), (192, 32 * speedup), (64, 64)):
        loads, pairs = -(-keys * dim // 4096) * 2, keys * VALUE_DIMS[dim] // 512
        work = {"v_mfma": mfmas(keys, dim, VALUE_DIMS[dim]), "v_exp": keys // 2, widen: pairs}
        title, kernel = prefill + f", heads of {dim}" * (dim != 128), "CdnaPrefillPingPong<.*fp8"
        loop = Loop(title, "attention", kernel, 8, loads, 0, work, load="global_load_dwordx2")
        yield replace(loop, defines=DEFINES[torch.bfloat16, dim])
    for suffix, dim, waves in ((", heads of 256", 256, 4), (", portable", 128, 8)):
        work = {"v_mfma": mfmas(32, dim, dim), widen: dim // 16, "ds_write_b128": 3 * dim // 128}
        loop = Loop(
            prefill + suffix, "attention", "PortableGqa<.*32<fp8", waves, dim // 64, 0, work
        )
        yield replace(loop, defines=DEFINES[torch.bfloat16, dim])
    for heads, name, shares, tiles in ((16, "PortableMla", 4, 1), (64, "CdnaMlaM64", 2, speedup)):
        waves, columns = heads // 16 * shares, 512 // shares
        loads = 16 * tiles // waves + 1
        tile = {"v_mfma": mfmas(32, columns, columns) + 4}  # 4 for RoPE
        work = tile | {widen: columns // 4, "ds_write_b128": loads + 2}
        if tiles == 2:  # the loader widens a second copy
            work |= {widen: 8 * (loads - 1), "ds_write_b128": 3 * loads}
        title, kernel = f"MLA, {heads} heads, fp8 queries", name + "<Policy<bf16.*Fp8"
        loop = Loop(title, "mla", kernel, waves, loads, 32 * tiles * 576, work)
        yield replace(loop, inner_lap=tile if tiles == 2 else None)


def _indexer_loops(speedup: int) -> Iterator[Loop]:
    work = {"v_mfma": 64 // speedup, "v_cvt_(pk_f32|scalef32_pk_f16)_fp8": 64}
    widened = f"PortableIndexer<fp16.*, {64 * speedup}, 2>"
    yield Loop("indexer, decode", "indexer", widened, 4, 8, 256 * 132, work)
    yield Loop("indexer, prefill", "indexer", widened, 4, 8, 0, work)
    tokens, mfmas = 2 + speedup, 32 // speedup**2
    loop = partial(Loop, family="indexer", kernel="PortableIndexer<fp8.*, 64, 2>", waves=4, loads=8)
    yield loop("indexer, decode, fp8 queries", memory_bytes=256 * 132, work={"v_mfma": mfmas})
    work = {"v_mfma": tokens * mfmas, "global_store": tokens}
    yield loop("indexer, prefill, fp8 queries", memory_bytes=0, work=work)


def _streaming_loops(speedup: int) -> Iterator[Loop]:
    def results(runs: int) -> dict[str, int]:
        """Rounds runs of 8 to bf16, which gfx942 does by hand, and stores them."""
        return {"v_cvt_pk_bf16|v_cmp_[ou]_f32": 8 * runs // speedup, "global_store_dwordx4": runs}

    work = {"v_cvt_pk_fp8": 16, "v_rsq": 1, "v_mov_b32_dpp": 12, "global_store_(byte|dwordx2)": 8}
    kernel = "FusedMLACache<bf16, SubwarpRow<16,"
    rope = {"global_load_dwordx2": 4, "v_fmac?_f32": 8, "global_store_dwordx2": 2}
    yield Loop("fused cache op", "cache", kernel, 3, 8, 8 * (1024 + 520 + 2 * 128), work, rope)
    work = results(4) | {"v_rsq": 1, "s_barrier": 1}
    yield Loop("RMS norm", "norm", r"Norm<bf16, \(NormForm\)0", 4, 8, 8192 * 4, work)
    kernel = "WriteParts<bf16, true, TableAngles<bf16>, 256, 4"
    work = results(8) | {"v_fmac?_f32": 64}
    yield Loop("RoPE and append", "rope", kernel, 4, 8, 256 * 256, work)
    yield Loop("top-k, maxima", "topk", "TopKMaxima", 4, 4, 256 * 64, {"global_store": 2})
    work = {"v_exp": 32}
    yield Loop("sampling, summaries", "sampling", "Summarize<PlainRows", 4, 8, 256 * 128, work)
    yield Loop("MoE dispatch", "moe", "Dispatch<", 4, 4, 256 * 128, {"global_store_dwordx4": 4})
    yield Loop("MoE combine", "moe", "Combine<bf16", 4, 8, 256 * 144, results(1))


def loops(arch: str) -> list[Loop]:
    speedup = 2 if arch == "gfx950" else 1  # of an MFMA, and of rounding to bf16
    kinds = (_attention_loops, _mla_loops, _fp8_query_loops, _indexer_loops, _streaming_loops)
    return [loop for kind in kinds for loop in kind(speedup)]


def recipe_of(loop: Loop, arch: str) -> Recipe:
    recipes = default_modules([Target(arch)], [loop.family])
    return next(recipe for recipe in recipes if recipe.defines == loop.defines)


_disassembly = cache(amd_disassembly)


def turn_of(loop: Loop, arch: str, work: dict[str, int] | None = None) -> list[Instruction]:
    code = parse_kernel(_disassembly(recipe_of(loop, arch)), loop.kernel)
    return cheapest_turn(code, work or {**loop.work, loop.load: loop.loads})


def _mfma_cycles(name: str) -> int:
    return name.startswith("v_mfma") * 16 << ("32x32" in name) + name.endswith("f8f6f4")


def _vector_cycles(name: str, unit: Unit) -> int:
    if name.startswith("v_mfma"):
        return unit.mfma_hold
    if re.match("v_(exp|log|rcp|rsq|sqrt)_", name):
        return unit.transcendental
    return 4 * name.startswith("v_")


def _lds_bytes(name: str) -> int:
    if access := re.match(r"ds_(?:read|write)(2?)\w*?_b(\d+)", name):
        return int(access[1] or 1) * max(int(access[2]) // 8, 4) * _LANES
    return name.startswith("ds_") * 4 * _LANES


def resident_waves(loop: Loop, arch: str) -> int:
    used = next(
        k for k in kernel_resources(recipe_of(loop, arch)) if re.search(loop.kernel, k.name)
    )
    by_registers = min(_REGISTERS // (-(-used.registers // 8) * 8), _SIMD_WAVES) * _SIMDS
    lds_bytes = Target(arch).hardware.shared_kib << 10
    blocks = min(by_registers // loop.waves, lds_bytes // max(used.shared_bytes, 1))
    return blocks * loop.waves


@dataclass(frozen=True)
class Estimate:
    waves: int
    in_flight: int
    cycles: dict[str, float]
    ceiling: float


def estimate(loop: Loop, arch: str) -> Estimate:
    unit, turn, waves = UNITS[arch], turn_of(loop, arch), resident_waves(loop, arch)
    in_flight = loads_in_flight(turn, loop.load)
    if loop.inner_lap:
        turn += turn_of(loop, arch, loop.inner_lap)
    block = turn * (loop.waves - 1) + (
        turn_of(loop, arch, loop.last_wave) if loop.last_wave else turn
    )
    simds = min(waves, _SIMDS)
    memory = loop.memory_bytes / unit.memory_rate * unit.clock
    mfma = sum(_mfma_cycles(op.name) for op in block) / simds
    cycles = {
        "Memory": memory,
        "MFMA": mfma,
        "Vector": sum(_vector_cycles(op.name, unit) for op in block) / simds,
        "Scalar": count(block, "s_"),
        "LDS": sum(_lds_bytes(op.name) for op in block) / unit.lds_rate,
    }
    # A turn waits for its loads, once for each batch of them, while other blocks take theirs.
    batches = -(-loop.loads // max(in_flight, 1)) if memory else 0
    cycles["Latency"] = batches * _LATENCY_NS * unit.clock * loop.waves / waves
    roofline = max(memory, mfma * simds / _SIMDS)
    return Estimate(waves, in_flight, cycles, roofline / max(cycles.values()))


def main() -> None:
    activate()
    rows = [
        (loop.title, arch, estimate(loop, arch))
        for same in zip(*map(loops, UNITS), strict=True)
        for arch, loop in zip(UNITS, same, strict=True)
    ]
    headings = ["Waves", "In flight", *rows[0][2].cycles, "Ceiling"]
    print("| Loop | GPU |", " | ".join(headings), "|")
    print("|---|---|" + "--:|" * len(headings))
    for title, arch, e in rows:
        figures = " | ".join(f"{x:,.0f}" for x in (e.waves, e.in_flight, *e.cycles.values()))
        print(f"| {title} | {arch} | {figures} | {e.ceiling:.0%} |")


if __name__ == "__main__":
    main()
