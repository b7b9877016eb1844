"""FlashInfer's cascade and block-sparse wrappers, against float64."""

import math

import pytest
import torch
from torch.nn.functional import pad

from aiter_like.compat import flashinfer
from aiter_like.testing.attention.cases import attention_arguments, expected_attention
from aiter_like.testing.mla.cases import assert_attention_matches
from aiter_like.testing.prefix.cases import prefix_arguments

SHAPE = 8, 2, 128, 16  # heads, KV heads, their width, and the page size


@pytest.fixture
def workspace(device):
    return torch.empty(0, dtype=torch.uint8, device=device)


def flat(table, lens):
    """FlashInfer's indptr, indices and last_page_len."""
    return pad((table >= 0).sum(1).cumsum(0), (1, 0)).int(), table[table >= 0], (lens - 1) % 16 + 1


def assert_output_matches(out, whole):
    expected = expected_attention(whole)
    assert_attention_matches((out, expected[1]), expected)


@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_three_levels(device, workspace, use_cuda_graph):
    scoring = {"causal": True, "sm_scale": 0.2, "logits_soft_cap": 3.0}
    levels = [[(3, 2)], [(1, 0), (2, 1)]]
    a, whole = prefix_arguments(device, levels, [20, 3, 9], [5, 1, 9], **scoring)
    by_level = [(each.qo_indptr, *flat(each.page_table, each.kv_lens)) for each in a["prefixes"]]
    by_level.append((a["qo_indptr"], *flat(a["page_table"], a["kv_lens"])))
    lists = list(zip(*by_level, strict=True))
    buffers = [[torch.zeros_like(x) for x in each] for each in lists]
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(
        3, workspace, "HND", use_cuda_graph, *buffers
    )
    wrapper.plan(*lists, *SHAPE, **scoring, q_data_type=torch.bfloat16)
    cache = torch.stack([a["k_cache"], a["v_cache"]], 1).transpose(2, 3)
    assert_output_matches(wrapper.run(a["q"], cache), whole)
    with pytest.raises(NotImplementedError, match="window_left is not supported"):
        wrapper.plan(*lists, *SHAPE, window_left=4)
    with pytest.raises(ValueError, match=r"each of 3 levels, .* got \[2, 2, 2, 2\]"):
        wrapper.plan(*(each[1:] for each in lists), *SHAPE)


@pytest.mark.parametrize(("q_lens", "pages"), [(None, 2), (None, 0), ([5, 1], 2)])
def test_one_prefix_outside_the_cache(device, workspace, q_lens, pages):
    dtype = torch.float16 if q_lens else torch.bfloat16
    a, whole = prefix_arguments(device, [[(2, pages)]], [20, 3], q_lens, dtype=dtype)
    cache, own = (a["k_cache"], a["v_cache"]), flat(a["page_table"], a["kv_lens"])
    shared = [each[a["prefixes"][0].page_table[0, :pages]].flatten(0, 1) for each in cache]
    if q_lens:
        wrapper = flashinfer.BatchPrefillWithSharedPrefixPagedKVCacheWrapper(workspace)
        wrapper.begin_forward(a["qo_indptr"], *own, *SHAPE)
    else:
        wrapper = flashinfer.BatchDecodeWithSharedPrefixPagedKVCacheWrapper(workspace)
        wrapper.begin_forward(*own, *SHAPE, dtype)
    assert_output_matches(wrapper.forward(a["q"], *shared, cache, *[True] * bool(q_lens)), whole)


@pytest.mark.parametrize(
    ("rows", "columns", "has_mask"), [(1, 1, False), (8, 16, False), (8, 4, True)]
)
def test_block_sparse_attention(device, workspace, rows, columns, has_mask):
    queries, keys = 21, 48
    a = attention_arguments(device, [keys], [queries], page_size=None)
    kept = torch.rand(-(-queries // rows), keys // columns, device=device) < 0.5
    kept[0], kept[-1, 0] = False, True
    blocks = kept[..., None, None] & (torch.rand(*kept.shape, rows, columns).to(device) < 0.7)
    blocks = blocks if has_mask else kept[..., None, None].expand_as(blocks)
    layout = pad(kept.sum(1).cumsum(0), (1, 0)).int(), kept.nonzero()[:, 1].int()
    wrapper = flashinfer.BlockSparseAttentionWrapper(workspace)
    wrapper.plan(
        *layout, queries, keys, rows, columns, *SHAPE[:3], mask=blocks[kept] if has_mask else None,
        q_data_type=torch.bfloat16, o_data_type=torch.bfloat16,
    )  # fmt: skip
    out, lse = wrapper.run(a["q"], a["k"][:keys], a["v"][:keys], return_lse=True)
    dense = blocks.transpose(1, 2).reshape(-1, keys)[:queries].flatten()
    assert_attention_matches((out, lse * math.log(2)), expected_attention(a | {"mask": dense}))
    with pytest.raises(ValueError, match="the plan has N=48, but k and v 51 and 51"):
        wrapper.run(a["q"], a["k"], a["v"])
    with pytest.raises(ValueError, match=r"indptr must have ceil\(M / R\) \+ 1 entries"):
        wrapper.plan(*layout, queries + rows, keys, rows, columns, *SHAPE[:3])


@pytest.mark.parametrize("form", ["block_mask", "q2k_indices"])
def test_blocks_for_each_head(device, workspace, form):
    a = attention_arguments(device, [45], [21], page_size=None, causal=False)
    kept = torch.rand(8, 3, 3, device=device) < 0.6
    blocks = {"block_mask": kept}
    if form == "q2k_indices":
        blocks = {form: (~kept).byte().argsort(stable=True).int(), "q2k_num": kept.sum(2).int()}
    wrapper = flashinfer.BlockSparseAttentionWrapper(workspace)
    dtypes = {"q_data_type": torch.bfloat16, "o_data_type": torch.bfloat16}
    wrapper.plan(None, None, 21, 45, 8, 16, *SHAPE[:3], **blocks, **dtypes)
    dense = kept.repeat_interleave(8, 1).repeat_interleave(16, 2)[None]
    assert_output_matches(wrapper.run(a["q"], a["k"][:45], a["v"][:45]), a | {"mask": dense})
