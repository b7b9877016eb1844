"""Reads AMD disassembly, and finds the cheapest way round a kernel's loop that does given work."""

import heapq
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from operator import gt

WIDE_LOAD = "global_load_dwordx[34]"  # the compiler may split the last word from 16 bytes
_LINE = re.compile(r"^\t(\w+)(.*?) *// ([0-9A-F]+): ([0-9A-F]+)", re.MULTILINE)


@dataclass(frozen=True)
class Instruction:
    name: str
    operands: str
    successors: tuple[int, ...]  # indices in the kernel


def parse_kernel(disassembly: str, name: str) -> list[Instruction]:
    """The first kernel whose demangled name holds the pattern `name`, namespaces left out.

    Its end leads back to its start, so that one wave after another is a loop too. Rows are
    taken to be full, so the bounds check round a wide load always passes.
    """
    kernels = re.split(r"^(?=[0-9a-f]{16} <)", disassembly.replace("aiter_like::", ""), flags=re.M)
    lines = _LINE.findall(
        next(text for text in kernels if re.search(name, text.partition("\n")[0]))
    )
    index_of = {int(address, 16): index for index, (_, _, address, _) in enumerate(lines)}
    code = []
    for index, (opcode, operands, address, word) in enumerate(lines):
        ends = opcode in ("s_branch", "s_endpgm") or index + 1 == len(lines)
        successors = [0] if opcode == "s_endpgm" else [] if ends else [index + 1]
        if opcode.startswith(("s_branch", "s_cbranch")):
            words = int.from_bytes(bytes.fromhex(word[4:]), "big", signed=True)
            successors.append(index_of[int(address, 16) + 4 + 4 * words])
        if opcode == "s_cbranch_execz" and any(
            re.match(WIDE_LOAD, skipped[0]) for skipped in lines[index : successors[1]][:4]
        ):
            successors.pop()
        code.append(Instruction(opcode, operands, tuple(successors)))
    return code


def cheapest_turn(code: list[Instruction], work: Mapping[str, int]) -> list[Instruction]:
    """The shortest cycle that has `work`: a count for each pattern that starts a name.

    Branches are taken as convenient, so every option is off and the length is a lower bound.
    """
    work = {pattern: wanted for pattern, wanted in work.items() if wanted}
    entries = {
        to for at, op in enumerate(code) if op.successors != (at + 1,) for to in op.successors
    }
    # By its start: each run of instructions with no other way in or out, and its work.
    runs, done = {}, {}
    for start in entries:
        end = start
        while code[end].successors == (end + 1,) and end + 1 not in entries:
            end += 1
        runs[start] = code[start : end + 1]
        done[start] = [count(runs[start], pattern) for pattern in work]

    # A cycle passes through work of each kind, so it may start at the kind that fewest runs have.
    origins = min(([s for s in runs if done[s][kind]] for kind in range(len(work))), key=len)
    queue: list[tuple[int, int, tuple[int, ...], tuple[int, ...]]]
    queue, seen = sorted((0, start, tuple(work.values()), ()) for start in origins), set()
    ahead = {origin: _work_ahead(runs, done, origin) for origin in origins}
    while queue:
        length, start, owed, path = heapq.heappop(queue)
        if path[:1] == (start,) and not any(owed):
            return [op for each in path for op in runs[each]]
        path += (start,)
        if (path[0], start, owed) in seen or any(map(gt, owed, ahead[path[0]][start])):
            continue
        seen.add((path[0], start, owed))
        owed = tuple(max(left - paid, 0) for left, paid in zip(owed, done[start], strict=True))
        for successor in runs[start][-1].successors:
            heapq.heappush(queue, (length + len(runs[start]), successor, owed, path))
    raise ValueError(f"no loop holds {dict(work)}")


def _work_ahead(
    runs: Mapping[int, list[Instruction]], done: Mapping[int, list[int]], origin: int
) -> dict[int, list[int]]:
    """For each run, the most work of each kind from there to the end of the lap. A lap ends at the
    origin or at any run that it has been through, but a run may repeat itself."""
    ahead: dict[int, list[int]] = {}
    stack = [origin]
    while stack:
        successors = runs[stack[-1]][-1].successors
        if fresh := [to for to in successors if to not in ahead and to not in stack]:
            stack.append(fresh[0])
            continue
        start = stack.pop()
        later = [ahead[to] for to in successors if to in ahead]
        repeats = sys.maxsize if start in successors else 1
        ahead[start] = [
            own * repeats + max(rest, default=0)
            for own, *rest in zip(done[start], *later, strict=True)
        ]
    return ahead


def count(code: list[Instruction], pattern: str) -> int:
    return sum(bool(re.match(pattern, op.name)) for op in code)


def loads_in_flight(turn: list[Instruction], load: str = WIDE_LOAD) -> int:
    """The loads not yet waited for: the fewest at any MFMA, or with no MFMA the most."""
    pending: list[Instruction] = []
    anywhere, at_mfma = [], []
    for op in turn + turn:
        if op.name.startswith(("global_", "flat_")):
            pending.append(op)
        elif wait := re.search(r"vmcnt\((\d+)\)", op.operands):
            del pending[: max(len(pending) - int(wait[1]), 0)]
        anywhere.append(count(pending, load))
        if op.name.startswith("v_mfma") and len(anywhere) > len(turn):
            at_mfma.append(anywhere[-1])
    return min(at_mfma, default=max(anywhere))
