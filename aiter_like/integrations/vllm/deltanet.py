"""Puts our layers in the place of vLLM's Gated DeltaNet and KDA layers."""

from importlib import import_module

from vllm.config import VllmConfig


def install(config: VllmConfig) -> None:
    """Other models are spared the import of vLLM's layers, and of their Triton kernels."""
    if config.model_config.is_hybrid:
        import_module(f"{__name__}_layers")
