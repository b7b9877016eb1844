"""vLLM's MoE layers on `moe_route` and `moe_experts`.

Only a platform may add a name to `--moe-backend`, so we join the choice that its default, "auto",
makes. Any other value, and any layer that we do not support, gets vLLM's own kernels.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import layer, modular_kernel, unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend, Fp8MoEKernelOracle
from vllm.model_executor.layers.fused_moe.oracle.unquantized import (
    UnquantizedMoeBackend,
    UnquantizedMoEKernelOracle,
)
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Dynamic128Sym,
    kFp8Static128BlockSym,
)

from aiter_like.integrations.vllm import is_chosen
from aiter_like.integrations.vllm.step import load_modules
from aiter_like.ops.moe.experts import moe_experts
from aiter_like.ops.moe.routing import moe_route

_logger = init_logger(f"vllm.{__name__}")
_ACTIVATIONS = "silu", "gelu", "gelu_tanh", "swigluoai"


class AiterLikeExperts(modular_kernel.FusedMoEExpertsModular):
    @staticmethod
    def is_supported_config(
        cls: Any, config: FusedMoEConfig, weight_key: Any, *others: Any
    ) -> tuple[bool, str | None]:
        multiple = 8 if weight_key is None else 128
        if config.hidden_dim % multiple or config.intermediate_size_per_partition % multiple:
            return False, f"its widths are not multiples of {multiple}"
        if config.in_dtype not in (torch.bfloat16, torch.float16):
            return False, f"its dtype is {config.in_dtype}"
        if config.num_local_experts > 1024:
            return False, "it has more than 1,024 experts on a rank"
        base = modular_kernel.FusedMoEExpertsModular
        supported: tuple[bool, str | None] = base.is_supported_config(
            cls, config, weight_key, *others
        )
        return supported

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_current_device() -> bool:
        return True

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return False

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        keys = weight_key, activation_key
        return keys in ((None, None), (kFp8Static128BlockSym, kFp8Dynamic128Sym))

    @staticmethod
    def _supports_activation(activation: MoEActivation) -> bool:
        return activation.value in _ACTIVATIONS

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        """Each of vLLM's all-to-all back ends has its own marks for padding."""
        return not moe_parallel_config.use_all2all_kernels

    @staticmethod
    def _supports_expert_bias() -> bool:
        return True

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduceNoOP:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, tokens: int, _: int, hidden: int, *others: Any) -> Any:
        return (0,), (0,), (tokens, hidden)

    def apply(
        self, output: Tensor, hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor,
        topk_ids: Tensor, activation: MoEActivation, expert_map: Tensor | None,
        apply_router_weight_on_input: bool, **others: Any,
    ) -> None:  # fmt: skip
        if self.post_gemm2_hook is not None:
            raise NotImplementedError(
                "aiter_like: this model reads each expert's result before their sum; name one of "
                "vLLM's kernels with --moe-backend"
            )
        if apply_router_weight_on_input:  # which vLLM has done
            topk_weights = torch.ones_like(topk_weights)
        moe_experts(
            hidden_states, w1, w2, topk_weights, topk_ids, w1_scale=self.w1_scale,
            w2_scale=self.w2_scale, w1_bias=self.w1_bias, w2_bias=self.w2_bias,
            activation=activation.value, interleaved=activation == MoEActivation.SWIGLUOAI,
            limit=self.activation_config.clamp_limit if activation == MoEActivation.SILU else None,
            expert_map=expert_map, out=output,
        )  # fmt: skip


def _takes(oracle: Any) -> bool:
    config = oracle.moe_config
    if not is_chosen() or config.moe_backend != "auto":
        return False
    keys = oracle.weight_key, oracle.activation_key
    is_supported, reason = AiterLikeExperts.is_supported_config(
        AiterLikeExperts, config, *keys, config.activation_format
    )
    if is_supported:
        load_modules("experts", "routing")
        _logger.info_once("Using aiter_like's MoE experts.")
    else:
        _logger.info_once("aiter_like leaves a MoE layer to vLLM: %s.", reason)
    return is_supported


def _select_fp8(theirs: Callable[..., Any], oracle: Any) -> Any:
    return (Fp8MoeBackend.OOT, AiterLikeExperts) if _takes(oracle) else theirs(oracle)


def _select_unquantized(theirs: Callable[..., Any], moe_config: FusedMoEConfig) -> Any:
    """Under Triton's name, vLLM leaves the weights in the checkpoint's order."""
    oracle = UnquantizedMoEKernelOracle(moe_config)
    if oracle.maybe_skip_for_requantization_source() is None and _takes(oracle):
        return UnquantizedMoeBackend.TRITON, AiterLikeExperts
    return theirs(moe_config)


def _route(router: Any, _: Tensor, logits: Tensor, *others: Any, **more: Any) -> Any:
    return moe_route(
        logits, router.top_k, scoring=router.scoring_func, renormalize=router.renormalize,
        bias=getattr(router, "e_score_correction_bias", None),
        groups=getattr(router, "num_expert_group", 1), top_groups=getattr(router, "topk_group", 1),
        scale=getattr(router, "routed_scaling_factor", 1.0),
        is_padding=get_moe_padding_mask(len(logits)) if router.masks_padding else None,
    )  # fmt: skip


def _can_route(router: Any) -> bool:
    if type(router) not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        return False
    experts, groups = router.global_num_experts, getattr(router, "num_expert_group", 1)
    return (
        router.scoring_func in ("softmax", "sigmoid")
        and router.top_k <= 32
        and groups <= 32
        and groups < experts <= 1024
        and experts % groups == 0
        and not getattr(router, "num_fused_shared_experts", 0)
        and all(getattr(router, name, None) is None for name in ("_hash_indices_table", "bias_vl"))
    )


def _create_router(theirs: Callable[..., Any], *args: Any, **options: Any) -> Any:
    router = theirs(*args, **options)
    if is_chosen() and _can_route(router):
        load_modules("routing")
        router._compute_routing = functools.partial(_route, router)
    return router


def _wrap(owner: object, name: str, ours: Callable[..., Any]) -> None:
    theirs = getattr(owner, name)
    setattr(owner, name, functools.wraps(theirs)(lambda *args, **kw: ours(theirs, *args, **kw)))


@functools.cache
def _join_choices() -> None:
    _wrap(Fp8MoEKernelOracle, "select_oot_backend", _select_fp8)
    _wrap(unquantized_fused_moe_method, "select_unquantized_moe_backend", _select_unquantized)
    _wrap(layer, "create_fused_moe_router", _create_router)


def install(config: VllmConfig) -> None:
    _join_choices()
