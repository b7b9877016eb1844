"""FlashInfer's forms of top-k, sampling and norms."""

import pytest
import torch

from aiter_like.compat import flashinfer


def test_top_k_binding_writes_into_its_outputs(device):
    binding = flashinfer.topk.radix_topk
    x = torch.tensor([[3.0, 9, 1, 7]], device=device)
    indices, values = x.new_zeros((1, 2), dtype=torch.int32), x.new_zeros((1, 2))
    binding(x, indices, values, None, 2)
    assert (indices.tolist(), values.tolist()) == ([[1, 3]], [[9, 7]])
    with pytest.raises(ValueError, match=r"must have shape .*3\], got \[1, 2\]"):
        binding(x, indices, values, None, 3)
    with pytest.raises(ValueError, match="must not overlap"):
        binding(x, indices, indices.view(torch.float32), None, 2)
    assert indices.tolist() == [[1, 3]]


def test_top_k_transforms(device):
    x = torch.tensor([[3.0, 9, 1, 7, 8], [5, 4, 6, 2, 0], [1, 1, 1, 9, 9]], device=device)
    lengths, starts, rows = torch.tensor([[4, 1, 3], [1, 2, 0], [1, 0, 1]], device=device).int()
    table = torch.tensor([[10, 11, 12, 13, 14], [20, 21, 22, 23, 24]], device=device).int()
    ragged = flashinfer.top_k_ragged_transform(x, starts * 100, lengths, 2, row_starts=starts)
    assert (ragged.tolist(), ragged.dtype) == ([[100, 103], [200, -1], [0, 1]], torch.int32)
    transform, last = flashinfer.top_k_page_table_transform, flashinfer.TopKTieBreak.LARGE
    slots = transform(x, table, lengths, 2, rows, tie_break=last, row_starts=starts)
    assert slots.tolist() == [[21, 24], [12, -1], [21, 22]]
    out, raw = torch.empty(2, 3, 2, dtype=torch.int32, device=device)
    assert transform(x, table, lengths, 2, rows, page_size=2, out=out, out_raw_indices=raw) is out
    assert out.tolist() == [[41, 43], [20, -1], [40, 41]]
    assert raw.tolist() == [[1, 3], [0, -1], [0, 1]]
    with pytest.raises(ValueError, match="page_table_row_starts must be a tensor"):
        transform(x, table, lengths, 2, rows, row_starts=starts, page_size=2)
    with pytest.raises(ValueError, match="must not overlap"):
        transform(x, table, lengths, 2, rows, out=out, out_raw_indices=out)


@pytest.mark.parametrize("page_size", [1, 16])
def test_top_k_transforms_of_long_rows(device, ints, page_size):
    k, lengths, starts = 100, [0, 60, 100, 3000], [7, 0, 33, 96]
    x, table = torch.randn(4, 3100, device=device), torch.randperm(8000).view(2, -1).to(device)
    requests, offsets, first_pages = [1, 0, 0, 1], [5, 0, 900, 70], [3, 0, 9, 1]
    ragged = flashinfer.top_k_ragged_transform(
        x, ints(*offsets), ints(*lengths), k, row_starts=ints(*starts)
    )
    paged = flashinfer.top_k_page_table_transform(
        x, table.int(), ints(*lengths), k, ints(*requests), row_starts=ints(*starts),
        page_table_row_starts=ints(*first_pages), page_size=page_size,
    )  # fmt: skip
    for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        best = x[row, start : start + length].double().argsort(descending=True)[:k]
        pages = table[requests[row], first_pages[row] + best // page_size]
        slots = pages * page_size + best % page_size
        for found, expected in (ragged[row], best + offsets[row]), (paged[row], slots):
            assert sorted(found[: len(best)].tolist()) == sorted(expected.tolist())
            assert (found[len(best) :] == -1).all()


def test_further_keywords_are_hints_or_refused(device):
    probs = torch.tensor([[0.1, 0.7, 0.2]], device=device)
    sample = flashinfer.top_k_top_p_sampling_from_probs
    assert sample(probs, 1, 1.0, top_k_max=1, batch_invariant=False).item() == 1
    assert flashinfer.top_k_renorm_probs(probs, 1, True).tolist() == [[0, 1, 0]]
    for keywords in ({"batch_invariant": True}, {"out": probs}):
        with pytest.raises(NotImplementedError, match=f"from_probs: {min(keywords)} is not supp"):
            sample(probs, 1, 1.0, **keywords)
    with pytest.raises(TypeError, match="positional"):
        flashinfer.top_k_renorm_probs(probs, 1, True, True)


def test_layernorm_quant(device):
    x, (weight, bias) = torch.randn(3, 64).bfloat16().to(device), torch.randn(2, 64, device=device)
    out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    flashinfer.layernorm_quant(out, x, weight, bias, 0.25)
    exact = torch.layer_norm(x.double(), (64,), weight.double(), bias.double(), 1e-6) / 0.25
    torch.testing.assert_close(out.double(), exact, rtol=2**-4, atol=2**-10)
