"""Rows for decoding after one shared prefix: `prefix-b<batch>-<its keys>`, with 256 keys of each
request's own. The variant `unshared` is `paged_attention` on the same pages."""

from functools import partial

from aiter_like import paged_attention
from aiter_like.bench.harness import Row, Workload
from aiter_like.ops.attention.shared_prefix import shared_prefix_attention
from aiter_like.testing.attention.cases import attention_plan, expected_attention
from aiter_like.testing.mla.cases import assert_attention_matches
from aiter_like.testing.prefix.cases import prefix_arguments

_OWN_KEYS, _PAGE_SIZE, _HEADS, _KV_HEADS, _HEAD_DIM = 256, 16, 32, 8, 128


def decode(batch: int, shared_keys: int) -> Workload:
    a, whole = prefix_arguments(
        "cuda", [[(batch, shared_keys // _PAGE_SIZE)]], [_OWN_KEYS] * batch, heads=_HEADS,
        kv_heads=_KV_HEADS, head_dim=_HEAD_DIM, page_size=_PAGE_SIZE,
    )  # fmt: skip
    (level,) = a["prefixes"]
    lengths = {"kv_lens": level.kv_lens, "qo_indptr": level.qo_indptr, "causal": False}
    a |= {"plan": attention_plan(a), "prefixes": level._replace(plan=attention_plan(a | lengths))}
    run = partial(shared_prefix_attention, **a)
    return Workload(
        run,
        lambda: assert_attention_matches(run(return_lse=True), expected_attention(whole)),
        (shared_keys + batch * _OWN_KEYS) * _KV_HEADS * _HEAD_DIM * 4 + a["q"].nbytes,
        a["q"].nbytes,
        4 * batch * (shared_keys + _OWN_KEYS) * _HEADS * _HEAD_DIM,
        variants={"unshared": partial(paged_attention, **whole, plan=attention_plan(whole))},
        work=f"{batch} x 1 on {shared_keys:,} shared + {_OWN_KEYS}",
    )


ROWS = [
    Row(f"prefix-b{batch}-{keys // 1024}k", partial(decode, batch, keys))
    for batch, keys in [(8, 2048), (64, 2048), (64, 16384), (256, 8192)]
]
