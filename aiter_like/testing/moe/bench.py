"""Rows for the MoE all-to-all: DeepSeek-V3's layer, with 8 ranks side by side on one GPU.

A row times all ranks together, so its bytes are the sum of theirs, and none crosses a link.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch

from aiter_like.bench.harness import Peer, Row, Workload
from aiter_like.bench.timing import Work
from aiter_like.ops.moe.endpoint import PeerEndpoint
from aiter_like.testing.moe.cases import Case, RanksOnStreams

RANKS, HIDDEN, TOP_K, EXPERTS = 8, 7168, 8, 256
FLASHINFER_MODULE = "flashinfer.comm.trtllm_moe_alltoall"  # 0.6 has it, and 0.7 has not


def _repeatable(ranks: RanksOnStreams, step: Callable[[int], object]) -> Work:
    """One half of a round, over and over. The kernels allow that; only our host check does not."""
    rounds = {info: info.round for info in ranks.metainfo if isinstance(info, PeerEndpoint)}

    def run() -> None:
        for info, state in rounds.items():
            info.round = state
        ranks.each(step)

    return run


def _dispatch(ranks: RanksOnStreams) -> Work:
    return _repeatable(ranks, ranks.dispatch)


def _combine(ranks: RanksOnStreams, in_workspace: bool) -> Work:
    ranks.each(ranks.dispatch)
    return _repeatable(ranks, partial(ranks.combine, in_workspace=in_workspace))


def _round(ranks: RanksOnStreams) -> Work:
    return partial(ranks.each, ranks.dispatch, partial(ranks.combine, in_workspace=True))


def _flashinfer(case: Case, work: Callable[[RanksOnStreams], Work]) -> Work:
    from flashinfer import comm

    alone = RanksOnStreams(Case("cuda", [1], top_k=TOP_K, hidden=HIDDEN, padding=0), comm)
    alone.each(alone.dispatch, alone.combine)  # loads its kernels while no rank waits
    return work(RanksOnStreams(case, comm))


def all_to_all(kind: str, tokens: int) -> Workload:
    case = Case(
        "cuda", [tokens] * RANKS, top_k=TOP_K, num_experts=EXPERTS, hidden=HIDDEN, padding=0,
        extra=[(TOP_K, torch.float32)],
    )  # fmt: skip
    own, sent = tokens * RANKS, sum(int(case.goes_to(rank).sum()) for rank in range(RANKS))
    out, back = case.dispatch_row_bytes, 2 * HIDDEN
    kinds: dict[str, tuple[Callable[[RanksOnStreams], Work], int, int]] = {
        "dispatch": (_dispatch, own * out, sent * out),
        "combine": (partial(_combine, in_workspace=True), sent * back, own * back),
        "copy-combine": (
            partial(_combine, in_workspace=False),
            2 * sent * back,
            (sent + own) * back,
        ),
        "round": (_round, own * out + sent * back, sent * out + own * back),
    }
    work, bytes_read, bytes_written = kinds[kind]
    # All of FlashInfer's combine blocks wait, one for each token, so they must all fit on the GPU.
    fits = kind == "dispatch" or own <= torch.cuda.get_device_properties().multi_processor_count
    has_peer = fits and find_spec("flashinfer") and find_spec(FLASHINFER_MODULE)
    peer = Peer("flashinfer", "flashinfer", partial(_flashinfer, case, work))
    return Workload(
        run=work(RanksOnStreams(case, timeout=2)),
        check=lambda: RanksOnStreams(case, timeout=2).run_and_check(kind != "copy-combine"),
        bytes_read=bytes_read,
        bytes_written=bytes_written,
        peers=(peer,) if has_peer else (),
    )


ROWS = [
    Row(f"a2a-{kind}-{tokens}", partial(all_to_all, kind, tokens))
    for tokens in (8, 128, 2048)
    for kind in ("dispatch", "combine", "copy-combine", "round")
]
