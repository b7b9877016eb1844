"""The bookkeeping that vLLM's CPU runner has in C++, for greedy decoding with no drafts.

`rows` gives each request of the batch its row in the runner's tables, and `starts` its tokens.
"""

import torch

_OPS = {}


def _op(function):
    _OPS[function.__name__] = function
    return function


def install():
    for name, function in _OPS.items():
        setattr(torch.ops._C, name, function)


def _requests(rows, starts):
    """(index in the batch, row, slice of tokens, number of tokens)"""
    bounds = starts.tolist()
    for i, row in enumerate(rows.tolist()):
        yield i, row, slice(bounds[i], bounds[i + 1]), bounds[i + 1] - bounds[i]


@_op
def init_cpu_memory_env(numa_nodes):
    pass


@_op
def prepare_prefill_inputs_cpu(ids, next_ids, rows, starts, all_ids, prompt_lens, computed):
    for _, row, tokens, count in _requests(rows, starts):
        if computed[row] < prompt_lens[row]:
            ids[tokens] = all_ids[row, computed[row] :][:count]


@_op
def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, seq_lens):
    seq_lens.zero_()
    for i, row, tokens, count in _requests(rows, starts):
        positions[tokens] = computed[row] + torch.arange(count)
        seq_lens[i] = computed[row] + count


@_op
def combine_sampled_and_draft_tokens_cpu(ids, rows, sampled, starts, seq_lens, prompt_lens, *_):
    last_tokens = starts[1 : len(rows) + 1].long() - 1
    is_decoding = seq_lens[: len(rows)] > prompt_lens[rows]
    ids[last_tokens[is_decoding]] = sampled[rows[is_decoding]].flatten().to(ids.dtype)
    return last_tokens


@_op
def post_update_cpu(rows, computed, last, bins, sampled, counts, rejected, starts, all_ids, lens):
    for i, row, _, count in _requests(rows, starts):
        computed[row] += count
        if counts[i]:
            all_ids[row, lens[row]] = last[row] = int(sampled[i, 0])
            lens[row] += 1


@_op
def gather_block_table_cpu(table, out, rows, num_blocks, padded_batch):
    out[: len(rows)] = table[rows]


@_op
def compute_slot_mapping_cpu(table, slots, rows, starts, positions, block_size, is_on, padding):
    slots.fill_(padding)
    for _, row, tokens, _ in _requests(rows, starts) if is_on else ():
        at = positions[tokens]
        slots[tokens] = table[row, at // block_size].long() * block_size + at % block_size


@_op
def gumbel_sample_cpu(logits, rows, temperatures, *_):
    assert not temperatures[rows].any(), "the simulated platform only decodes greedily"
    return logits.argmax(-1)
