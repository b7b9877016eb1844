"""Makes the sample of a real model's queries, keys and values that the accuracy tests tile.

    python -m build_tools.model_sample

It downloads the model, runs it on the start of this project's LICENSE, and keeps what one KV head
of one layer is given after RoPE.
"""

from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModel, AutoTokenizer

from aiter_like.testing.attention.long_context import SAMPLE

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LAYER, _KEYS, _QUERY_TOKENS = 15, 448, 64


def _attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    if layer.layer_idx == _LAYER:
        queries = q[0, : layer.num_key_value_groups, -_QUERY_TOKENS:].transpose(0, 1).flatten(0, 1)
        kept = {"q": queries, "k": k[0, 0], "v": v[0, 0]}
        arrays: dict[str, Any] = {name: x.half().numpy() for name, x in kept.items()}
        numpy.savez(SAMPLE, **arrays)
    return AttentionInterface()["sdpa"](layer, q, k, v, *args, **kwargs)


def main() -> None:
    AttentionInterface.register("sampled", _attend)
    model = AutoModel.from_pretrained(_MODEL, dtype=torch.float32, attn_implementation="sampled")
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    tokens = AutoTokenizer.from_pretrained(_MODEL)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        model(tokens[:, :_KEYS])


if __name__ == "__main__":
    main()
