"""Rows for `moe_route`, on fp32 logits."""

from functools import partial

from aiter_like.bench.harness import Row, Workload
from aiter_like.device import best_device
from aiter_like.ops.moe.routing import moe_route
from aiter_like.testing.experts import peers
from aiter_like.testing.routing.cases import router_arguments, run_and_check_routing


def routing(model: str, tokens: int) -> Workload:
    a = router_arguments(best_device(), model, tokens)
    return Workload(
        run=partial(moe_route, **a),
        check=partial(run_and_check_routing, a),
        bytes_read=a["logits"].nbytes,
        bytes_written=8 * tokens * a["top_k"],
        peers=peers.routing(a),
    )


ROWS = [
    Row(f"route-{model}-t{tokens}", partial(routing, model, tokens), time_host=tokens == 1)
    for model in ("deepseek-v3", "qwen3", "mixtral")
    for tokens in (1, 128, 8192)
]
