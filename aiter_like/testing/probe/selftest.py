"""What the kernels and the simulator assume of single instructions. Each check is one assumption.

CI runs these in the simulator, so one that fails on a GPU shows where the model is wrong.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from itertools import product

import torch
from torch import Tensor

from aiter_like.jit.decorator import compile_ops
from aiter_like.jit.target import target_for
from aiter_like.testing import streams
from aiter_like.testing.reference import cast
from aiter_like.testing.selftest import Checks


class Instruction(IntEnum):  # as in csrc/include/params/probe.h
    SHUFFLE_XOR, SHUFFLE, UNIFORM, BALLOT, APPROXIMATIONS = range(5)
    PACK_16, UNPACK_FP16, PACK_FP8, UNPACK_FP8 = range(5, 9)
    MATRIX_BF16, MATRIX_FP16, WIDE_MATRIX_BF16, WIDE_MATRIX_FP16 = range(9, 13)
    PERMUTE_BYTES, LOAD_MATRICES, LARGE_MATRIX_BF16, LARGE_MATRIX_FP16 = range(13, 17)
    FP8_TO_FP16, FP8_TO_BF16, MATRIX_FP8, LARGE_MATRIX_FP8 = range(17, 21)
    WIDE_MATRIX_FP8, LARGE_WIDE_MATRIX_FP8, LOAD_FP8_MATRICES = range(21, 24)
    WGMMA_FP8, WGMMA_FP8_FROM_SHARED = range(24, 26)


@compile_ops("probe", mutates=("results",))
def run_instruction(instruction: int, operands: Tensor, results: Tensor) -> None: ...


def _random(dtype: torch.dtype, lanes: int = 64) -> Tensor:
    """16 random bytes for each lane."""
    return torch.randint(256, (lanes, 16), dtype=torch.uint8).view(dtype)


def _floats() -> Tensor:
    """Four for each lane: ties, overflows and subnormals of every narrow format, and NaN."""
    every_bf16 = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16).float()
    fp16_ties = (torch.arange(4096) + 0.5) * torch.tensor([[2.0**-24], [1.0], [32.0]])
    bf16_ties = torch.arange(512) + 0.5
    return torch.cat([every_bf16, fp16_ties.flatten(), bf16_ties]).view(-1, 4)


def _expect(
    found: Tensor, expected: Tensor, *, given: Tensor | None = None, rtol: float = 0
) -> None:
    """Both are [lanes, values]. A failure shows the first wrong lane, and what it was given."""
    wrong = ~torch.isclose(found.double(), expected.double(), rtol, rtol, equal_nan=True).all(1)
    if wrong.any():
        lane = int(wrong.nonzero()[0])
        raise AssertionError(
            f"{int(wrong.sum())} of {len(wrong)} lanes are wrong. Lane {lane} holds "
            f"{found[lane].tolist()}, not {expected[lane].tolist()}"
            + ("" if given is None else f", given {given[lane].tolist()}")
        )


class Probes:
    def __init__(self, device: torch.device) -> None:
        self.device, self.target = device, target_for(device)
        self.wave_size = self.target.hardware.wave_size
        self.lanes = torch.arange(64)[:, None]  # one wave or two
        self.lane = self.lanes % self.wave_size
        self.wave_start = self.lanes - self.lane

    def run(self, instruction: Instruction, dtype: torch.dtype, **registers: Tensor) -> Tensor:
        """A lane has up to 32 bytes of a and of b, and 128 of c. It returns 128."""
        lanes = len(next(iter(registers.values())))
        operands = torch.zeros(lanes, 192, dtype=torch.uint8)
        for name, values in registers.items():
            data, start = values.contiguous().view(torch.uint8), 32 * "abc".index(name)
            operands[:, start : start + data.shape[1]] = data
        results = torch.zeros(lanes, 32, dtype=torch.int32, device=self.device)
        run_instruction(instruction, operands.view(torch.int32).to(self.device), results)
        return results.cpu().view(dtype)

    def follows(self, check: Callable[[streams.Copy, Tensor], None]) -> None:
        results = torch.zeros(64, 32, dtype=torch.int32, device=self.device)

        def copy(operands: Tensor) -> Tensor:
            run_instruction(Instruction.UNIFORM, operands, results)
            return results[:, 0]

        check(copy, results.new_zeros(64, 48))

    def shuffle_xor(self, bit: int) -> None:
        found = self.run(Instruction.SHUFFLE_XOR, torch.int32, a=self.lanes)
        _expect(found[:, bit, None], self.lanes ^ (1 << bit))

    def shuffle(self) -> None:
        sources = torch.randint(self.wave_size, (64, 1))
        found = self.run(Instruction.SHUFFLE, torch.int32, a=self.lanes, b=sources)
        _expect(found[:, :1], self.wave_start + sources)

    def uniform(self) -> None:
        found = self.run(Instruction.UNIFORM, torch.int32, a=self.lanes + 7)
        _expect(found[:, :1], self.wave_start + 7)

    def ballot(self) -> None:
        votes, bits = torch.randint(2, (64, 1)), torch.arange(self.wave_size)
        masks = self.run(Instruction.BALLOT, torch.int64, a=votes)[:, :1]
        _expect(masks >> bits & 1, votes[self.wave_start + bits, 0])

    def approximations(self) -> None:
        x = (torch.rand(1024, 4) * 12 - 6).exp2()
        exact = [f(x[:, i].double()) for i, f in enumerate(_APPROXIMATED)]
        found = self.run(Instruction.APPROXIMATIONS, torch.float32, c=x)
        _expect(found[:, :4], torch.stack(exact, 1), given=x, rtol=2**-21)

    def pack_16(self, dtype: torch.dtype) -> None:
        pairs, word = _floats().view(-1, 2), int(dtype == torch.float16)
        found = self.run(Instruction.PACK_16, dtype, c=pairs.repeat(1, 2))
        _expect(found[:, 2 * word : 2 * word + 2], pairs.to(dtype), given=pairs)

    def unpack_fp16(self) -> None:
        pairs = torch.arange(1 << 16).to(torch.int16).view(torch.float16).view(-1, 2)
        _expect(self.run(Instruction.UNPACK_FP16, torch.float32, a=pairs)[:, :2], pairs)

    def pack_fp8(self, dtype: torch.dtype) -> None:
        x = _floats()
        _expect(self.run(Instruction.PACK_FP8, dtype, c=x)[:, :4], cast(x, dtype), given=x)

    def unpack_fp8(self, instruction: Instruction, dtype: torch.dtype, wide: torch.dtype) -> None:
        bits = torch.arange(256).to(torch.uint8).view(64, 4)
        found = self.run(instruction, wide, a=bits)
        _expect(found[:, :4], bits.view(dtype), given=bits)

    def scale_fp8(self, dtype: torch.dtype, mantissas: Tensor) -> None:
        """Every fp8 value times each mantissa, with exponents from underflow to overflow."""
        powers = torch.tensor([-140.0, -127, -101, -100, -9, 0, 5, 99, 100, 101, 110, 127]).exp2()
        scales = (mantissas[:, None] * powers).repeat_interleave(16)[:, None]
        bits = torch.arange(256).to(torch.uint8).view(16, 16).repeat(len(scales) // 16, 1)
        found = self.run(Instruction.FP8_TO_BF16, torch.bfloat16, a=bits, c=scales)
        _expect(found[:, :16], (bits.view(dtype).float() * scales).bfloat16(), given=scales)

    def permute_bytes(self) -> None:
        data, selectors = _random(torch.uint8), _random(torch.uint8) % 8
        found = self.run(Instruction.PERMUTE_BYTES, torch.uint8, a=data, b=selectors)
        _expect(found[:, :4], data.gather(1, selectors[:, :4].long()))

    def mfma(self, instruction: Instruction, dtype: torch.dtype, side: int, depth: int) -> None:
        a, b, c = _small_integers(side, depth, side)
        across, part, terms = self.lane % side, self.lane // side, side * depth // 64
        r = torch.arange(side * side // 64)
        k, rows = terms * part + torch.arange(terms), r // 4 * 8 + 4 * part + r % 4
        registers = {"a": a[across, k].to(dtype), "b": b[k, across].to(dtype), "c": c[rows, across]}
        found = self.run(instruction, torch.float32, **registers)
        _expect(found[:, : len(r)], (a @ b + c)[rows, across])

    def read_transposed(self, instruction: Instruction, dtype: torch.dtype) -> None:
        rows = 8 // dtype.itemsize
        tiles = torch.randperm(64 * rows).to(dtype).view(4, rows, 16)  # one for each 16 lanes
        found = self.run(instruction, dtype, a=tiles.view(64, rows))
        _expect(found[:, :rows], tiles.transpose(1, 2).reshape(64, rows))

    def mma(self, instruction: Instruction, dtype: torch.dtype) -> None:
        a, b, c = _small_integers(16, 32 // dtype.itemsize, 8)
        group, e = self.lane // 4, torch.arange(4)
        rows, columns = group + e // 2 * 8, self.lane % 4 * 2 + e % 2
        registers = {
            "a": _words(a.to(dtype))[group + e % 2 * 8, self.lane % 4 + e // 2 * 4],
            "b": _words(b.T.to(dtype))[group, self.lane % 4 + e[:2] * 4],
            "c": c[rows, columns],
        }
        found = self.run(instruction, torch.float32, **registers)
        _expect(found[:, :4], (a @ b + c)[rows, columns])

    def wgmma(self, instruction: Instruction, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        """a b + c for 64 rows, 32 terms of e4m3 and 64 columns."""
        lane, e, i = torch.arange(128)[:, None], torch.arange(4), torch.arange(32)
        row = lane // 32 * 16 + lane % 32 // 4
        sums = row + i // 16 * 8, i % 16 // 2 * 8 + lane % 4 * 2 + i % 2
        left, right = (_words(x.to(torch.float8_e4m3fn)) for x in (a, b.T))
        if instruction == Instruction.WGMMA_FP8:
            left = left[row + e % 2 * 8, lane % 4 + e // 2 * 4]
        registers = {"a": left.view(128, 4), "b": right.view(128, 4), "c": c[sums]}
        return torch.empty_like(c).index_put(sums, self.run(instruction, c.dtype, **registers))

    def wgmma_layout(self, instruction: Instruction) -> None:
        a, b, c = _small_integers(64, 32, 64)
        _expect(self.wgmma(instruction, a, b, c), a @ b + c)

    def wgmma_truncation(self) -> None:
        """Any fp8 but NaN, from subnormals alone to the whole range, among few or many zeros."""
        for limit, density in product((8, 24, 127), (1.0, 0.25)):
            signs = torch.randint(2, (2, 64, 32)) << 7
            drawn = torch.randint(limit, signs.shape) * (torch.rand(signs.shape) < density) | signs
            a, b = drawn.to(torch.uint8).view(torch.float8_e4m3fn).float()
            size = (a @ b.T).std() * torch.randint(-12, 13, (64, 64)).exp2()
            c = torch.randn(64, 64) * size * torch.randint(2, (64, 64))
            _expect(self.wgmma(Instruction.WGMMA_FP8, a, b.T, c), _short_sums(a, b.T, c))

    def load_matrices(self) -> None:
        rows, e = _random(torch.int16), torch.arange(8)
        tile, group, pair = self.wave_start + e // 2 * 8, self.lane // 4, self.lane % 4 * 2 + e % 2
        expected = torch.cat([rows[tile + group, pair], rows[tile + pair, group]], 1)
        _expect(self.run(Instruction.LOAD_MATRICES, torch.int16, a=rows)[:, :16], expected)


_APPROXIMATED = (torch.rsqrt, torch.reciprocal, torch.exp2, torch.log2)
# Ties, their neighbours, and the ends of a binade.
_MANTISSAS = (
    torch.tensor([256, 257, 259, 511]) / 256 + torch.tensor([[-1], [0], [1]]) / 2**23
).flatten()


def _small_integers(m: int, k: int, n: int) -> list[Tensor]:
    """A, B and C whose A B + C is exact in any order."""
    return [torch.randint(-8, 9, shape).float() for shape in ((m, k), (k, n), (m, n))]


def _words(rows: Tensor) -> Tensor:
    return rows.contiguous().view(torch.int32)


def _short_sums(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """a b + c as Hopper's fp8 wgmma adds it up. Each term is truncated 13 bits below the largest
    exponent among them, where a product's is the sum of its factors'. So is the sum below its own.
    """

    def exponent(x: Tensor, least: int = -126) -> Tensor:
        return (x.frexp().exponent - 1).clamp(min=least).double().masked_fill(x == 0, -300)

    def truncated(x: Tensor, exponents: Tensor) -> Tensor:
        step = (exponents - 13).exp2()
        return (x / step).trunc() * step

    a, b, c = a[:, None].double(), b.T.double(), c[..., None].double()
    top = torch.cat([exponent(a, -6) + exponent(b, -6), exponent(c)], 2).amax(2, keepdim=True)
    total = truncated(torch.cat([a * b, c], 2), top).sum(2)
    return truncated(total, exponent(total))


def _fp8_matrix_checks(p: Probes, fp8: torch.dtype) -> Checks:
    if p.target.vendor == "hip":
        shapes = [(Instruction.MATRIX_FP8, 16, 32), (Instruction.LARGE_MATRIX_FP8, 32, 16)]
        if p.target.arch == "gfx950":
            shapes += [(Instruction.WIDE_MATRIX_FP8, 16, 128)]
            shapes += [(Instruction.LARGE_WIDE_MATRIX_FP8, 32, 64)]
        for instruction, side, depth in shapes:
            check = partial(p.mfma, instruction, fp8, side, depth)
            yield f"MFMA {side}x{side}x{depth} fp8 lane layout", check
        return
    yield "mma.m16n8k32 fp8 lane layout", partial(p.mma, Instruction.MATRIX_FP8, fp8)
    if "sm90" in p.target.folders:
        yield "fp8 wgmma lane layout", partial(p.wgmma_layout, Instruction.WGMMA_FP8)
        shared = Instruction.WGMMA_FP8_FROM_SHARED
        yield "fp8 wgmma reads both operands from swizzled tiles", partial(p.wgmma_layout, shared)
        yield "fp8 wgmma truncates its terms and its sum to 14 bits", p.wgmma_truncation


def checks(device: torch.device) -> Checks:
    p = Probes(device)
    is_amd, arch = p.target.vendor == "hip", p.target.arch
    if device.type == "cuda":
        yield "kernels run on a side stream", partial(p.follows, streams.on_a_side_stream)
        yield "kernels are captured in a graph", partial(p.follows, streams.in_a_graph)
    amd_moves = ("DPP quad_perm", "DPP quad_perm", "DPP row_half_mirror", "DPP row_ror")
    moves = (*amd_moves, "ds_swizzle", "ds_bpermute") if is_amd else ("shfl.bfly",) * 5
    for bit, move in enumerate(moves):
        yield f"{move} swaps lanes {1 << bit} apart", partial(p.shuffle_xor, bit)
    yield f"{'ds_bpermute' if is_amd else 'shfl.idx'} reads any lane", p.shuffle
    yield f"{'readfirstlane' if is_amd else 'shfl.idx'} reads lane 0", p.uniform
    yield f"ballot has a bit for each of {p.wave_size} lanes", p.ballot
    yield "rsq, rcp, exp2 and log2 are good to 21 bits", p.approximations
    yield "fp16 widens exactly", p.unpack_fp16
    if fp8 := p.target.hardware.fp8:
        reads = partial(p.unpack_fp8, dtype=fp8)
        yield f"fp8 is read as {fp8}", partial(reads, Instruction.UNPACK_FP8, wide=torch.float32)
        if is_amd:
            yield "fp8 widens to fp16", partial(reads, Instruction.FP8_TO_FP16, wide=torch.float16)
            scales = partial(p.scale_fp8, fp8)
            yield "fp8 times a power of two is exact", partial(scales, torch.tensor([1.0, -1, 0]))
            yield "scaled fp8 rounds to the nearest even bf16", partial(scales, _MANTISSAS)
        yield f"fp8 is written as {fp8}, to nearest even", partial(p.pack_fp8, fp8)
        yield from _fp8_matrix_checks(p, fp8)
    for dtype, name in ((torch.bfloat16, "BF16"), (torch.float16, "FP16")):
        narrow, wide = Instruction[f"MATRIX_{name}"], Instruction[f"WIDE_MATRIX_{name}"]
        yield f"{name.lower()} rounds to nearest even", partial(p.pack_16, dtype)
        if not is_amd:
            yield f"mma.m16n8k16 {name.lower()} lane layout", partial(p.mma, narrow, dtype)
            continue
        yield f"MFMA 16x16x16 {name.lower()} lane layout", partial(p.mfma, narrow, dtype, 16, 16)
        if arch == "gfx950":
            yield f"MFMA 16x16x32 {name.lower()} lane layout", partial(p.mfma, wide, dtype, 16, 32)
        large = Instruction[f"LARGE_MATRIX_{name}"]
        yield f"MFMA 32x32 {name.lower()} lane layout", partial(p.mfma, large, dtype, 32, 16)
    if arch == "gfx950":
        check = partial(p.read_transposed, Instruction.LOAD_MATRICES, torch.int16)
        yield "ds_read_b64_tr_b16 turns 4 rows of 16 into columns", check
        check = partial(p.read_transposed, Instruction.LOAD_FP8_MATRICES, torch.uint8)
        yield "ds_read_b64_tr_b8 turns 8 rows of 16 into columns", check
    if is_amd:
        yield "v_perm numbers its second operand's bytes first", p.permute_bytes
    else:
        yield "ldmatrix lane layouts, plain and transposed", p.load_matrices
