"""Causal attention in plain torch: this platform's own back end, for an engine that names none."""

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder


class TorchBackend(AttentionBackend):
    get_name = staticmethod(lambda: "CPU_ATTN")
    get_impl_cls = staticmethod(lambda: TorchImpl)
    get_builder_cls = staticmethod(lambda: TorchBuilder)


class TorchBuilder(AttentionMetadataBuilder):
    def __init__(self, *args):
        super().__init__(*args)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class TorchImpl(AttentionImpl):
    def __init__(self, num_heads, head_size, scale, *_):
        self.scale = scale

    def forward(self, layer, query, key, value, kv_cache, batch, output, **_):
        if batch is None:
            return output.fill_(0)
        cache = kv_cache.transpose(1, 2)
        slots = batch.slot_mapping
        cache[slots // cache.shape[1], slots % cache.shape[1]] = torch.cat((key, value), -1)
        starts = batch.query_start_loc.tolist()
        for i, length in enumerate(batch.seq_lens.tolist()):
            tokens = slice(starts[i], starts[i + 1])
            rows = cache[batch.block_table_tensor[i]].flatten(0, 1)[:length]
            q, (k, v) = query[tokens].transpose(0, 1), rows.transpose(0, 1).chunk(2, -1)
            visible = torch.ones(q.shape[1], length, dtype=torch.bool).tril(length - q.shape[1])
            output[tokens] = scaled_dot_product_attention(
                q, k, v, visible, scale=self.scale, enable_gqa=True
            ).transpose(0, 1)
        return output
