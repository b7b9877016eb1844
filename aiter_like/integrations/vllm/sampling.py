"""Top-k and top-p sampling in one kernel, for the batches that vLLM would give to FlashInfer."""

import functools
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.sample.sampler import Sampler

import aiter_like
from aiter_like.integrations.vllm import is_chosen
from aiter_like.integrations.vllm.step import load_modules


def install(config: VllmConfig) -> None:
    _take_over_new_samplers()


@functools.cache
def _take_over_new_samplers() -> None:
    create = Sampler.__init__

    @functools.wraps(create)
    def create_and_take_over(
        sampler: Sampler, vllm_config: VllmConfig, *args: Any, **kw: Any
    ) -> None:
        create(sampler, vllm_config, *args, **kw)
        if is_chosen(vllm_config):
            take_over(sampler)

    Sampler.__init__ = create_and_take_over


def take_over(sampler: Sampler) -> None:
    """Not if it must watermark, draw in fp64 or return its masks, or was told to fuse nothing."""
    is_plain = type(sampler) is Sampler and not sampler.use_fp64_gumbel
    if is_plain and not sampler.return_sampling_mask and envs.VLLM_USE_FLASHINFER_SAMPLER:
        load_modules("sampling")
        sampler.use_flashinfer = True  # vLLM then says which batches may be fused
        sampler._sample_random = functools.partial(_sample, sampler)


def _sample(sampler: Sampler, logits: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    *_, top_k, top_p, may_fuse = args
    if not may_fuse:  # a request is greedy, has a seed, or wants the filtered log-probabilities
        return Sampler._sample_random(sampler, logits, *args)
    tokens = aiter_like.top_k_top_p_sampling_from_logits(
        logits, 0 if top_k is None else top_k, 1.0 if top_p is None else top_p
    )
    return tokens.long(), logits
