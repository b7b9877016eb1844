"""The vLLM plug-in, which docs/vllm.md describes. Its entry point is `aiter_like_vllm`."""

from importlib import import_module
from typing import TYPE_CHECKING

from aiter_like_vllm import NAME, is_chosen

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["NAME", "install", "is_chosen"]

# Modules with an `install(config)`. What they replace must act as before for an engine that has not
# chosen us, since one process may hold both kinds.
PARTS: tuple[str, ...] = ("deltanet", "fusion", "ir_ops", "moe", "sampling")


def install(config: "VllmConfig") -> None:
    """Runs in each worker of an engine that has chosen us, before it builds its model."""
    for part in PARTS:
        import_module(f"{__name__}.{part}").install(config)
