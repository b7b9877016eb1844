"""A CPU that chooses back ends as a GPU does."""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability

from simulated_platform import runner_ops


class SimulatedPlatform(CpuPlatform):
    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True  # the one that needs no Triton

    @classmethod
    def import_kernels(cls):
        runner_ops.install()

    @classmethod
    def supports_fp8(cls):
        return True

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        if selected_backend is None:
            return "simulated_platform.attention.TorchBackend"
        refusals = selected_backend.get_class().validate_configuration(
            device_capability=DeviceCapability(9, 0), **attn_selector_config._asdict()
        )
        if refusals:
            raise ValueError(f"{selected_backend.name} is refused: {refusals}")
        return selected_backend.get_path()

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        from vllm.config import get_current_vllm_config  # which imports the platform

        backend = get_current_vllm_config().attention_config.mla_prefill_backend.get_class()
        if refusals := backend.validate_configuration(DeviceCapability(9, 0), mla_selector_config):
            raise ValueError(f"{backend.get_name()} is refused: {refusals}")
        return backend

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """In place of the CPU's own, which needs Triton and turns MLA's chunked prefill off."""
        vllm_config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.kernel_config.enable_jit_warmup = False
        compilation = vllm_config.compilation_config
        compilation.cudagraph_capture_sizes, compilation.compile_sizes = [], []
        compilation.custom_ops = ["none"]
        compilation.pass_config.fuse_norm_quant = compilation.pass_config.fuse_act_quant = False
        runner_ops.install()
