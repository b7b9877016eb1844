"""What the tests of `batch_invariant` share."""

from aiter_like.testing import assert_same_bits


def assert_same_bits_alone(run, a, together, request):
    """Runs one request of the batch `a` by itself, with no `qo_indptr` if it has one token."""
    ends = a["qo_indptr"][request : request + 2]
    first, end = ends.tolist()
    alone = {name: a[name][first:end] for name in a.keys() & {"q", "q_nope", "q_pe"}}
    alone |= {name: a[name][request : request + 1] for name in ("page_table", "kv_lens")}
    alone["qo_indptr"] = None if end - first == 1 else ends - first
    for mine, all_rows in zip(run(a | alone), together, strict=True):
        assert_same_bits(mine, all_rows[first:end])
