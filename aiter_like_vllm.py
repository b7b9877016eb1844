"""The entry point of aiter_like's vLLM plug-in, which docs/vllm.md describes.

vLLM calls `register` in each of its processes, whichever back end the user asks for. So this module
stands outside the package and only adds our names. The package is imported once one is chosen.
"""

import functools
from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import VllmConfig

NAME = "AITER_LIKE"
SUPPORTED_VERSION = "0.36."  # vLLM's plug-in points change with each minor version
_PLUGIN = "aiter_like.integrations.vllm"
BACKENDS = {
    NAME: f"{_PLUGIN}.gqa.GqaBackend",
    f"{NAME}_MLA": f"{_PLUGIN}.mla.MlaBackend",
    f"{NAME}_MLA_SPARSE": f"{_PLUGIN}.sparse.SparseMlaBackend",
}


def is_chosen(config: "VllmConfig | None" = None) -> bool:
    """Whether an engine, by default the one being built, was given `--attention-backend` ours."""
    from vllm.config import get_current_vllm_config_or_none

    config = config or get_current_vllm_config_or_none()
    backend = config and config.attention_config.backend
    return backend is not None and backend.name in BACKENDS


@functools.cache
def register() -> None:
    """The entry point in `vllm.general_plugins`."""
    if not (found := version("vllm")).startswith(SUPPORTED_VERSION):
        _refuse_our_names(found)
        return
    from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    members = [AttentionBackendEnum.register(name, path) for name, path in BACKENDS.items()]
    members.append(MLAPrefillBackendEnum.register(NAME, f"{_PLUGIN}.mla.MlaPrefill"))
    for member in members:
        member.__reduce_ex__ = functools.partial(_pickle, member)
    _watch_for_our_names()


def _pickle(member: Any, protocol: int) -> tuple[object, ...]:
    """A spawned engine unpickles its settings before it loads any plug-in."""
    return _unpickle, (type(member), member.name)


def _unpickle(backends: Any, name: str) -> object:
    register()
    return backends[name]


def _watch_for_our_names() -> None:
    """vLLM tells a plug-in neither of a new engine's settings nor of a new worker."""
    from vllm.config import VllmConfig
    from vllm.v1.worker.worker_base import WorkerBase

    resolve, start = VllmConfig.__post_init__, WorkerBase.__init__

    @functools.wraps(resolve)
    def resolve_settings(config: VllmConfig) -> None:
        resolve(config)
        if is_chosen(config):
            import_module(f"{_PLUGIN}.settings").switch_on(config)

    @functools.wraps(start)
    def start_worker(worker: WorkerBase, vllm_config: VllmConfig, *args: Any, **kw: Any) -> None:
        if is_chosen(vllm_config):
            import_module(_PLUGIN).install(vllm_config)
        start(worker, vllm_config, *args, **kw)

    VllmConfig.__post_init__, WorkerBase.__init__ = resolve_settings, start_worker


def _refuse_our_names(found: str) -> None:
    """Only a user who asks for us hears that this vLLM is unsupported."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum
    except ImportError:  # an older vLLM, whose own message lists the back ends that it has
        return
    enum_type: Any = type(AttentionBackendEnum)
    look_up = enum_type.__getitem__

    def refuse(backends: type, name: str) -> object:
        if name in BACKENDS:
            raise ValueError(
                f"aiter_like: --attention-backend {name} needs vLLM {SUPPORTED_VERSION}x, "
                f"got {found}"
            )
        return look_up(backends, name)

    enum_type.__getitem__ = refuse
