"""Making vLLM's Python code choose as it would on an NVIDIA GPU, with all that vLLM requires installed.

Its choices rest on the GPU's generation, on which packages it finds, and on a few answers of its compiled
library. Those are given here. No kernel can run.
"""

import importlib
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

COMPILED = "_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"
CHOOSERS = (  # the modules that ask the questions below
    "model_executor.layers.quantization.compressed_tensors.compressed_tensors",
    "platforms.cuda",
    "utils.flashinfer",
    "utils.deep_gemm",
    "utils.humming",
)
# vLLM's wheel holds DeepGEMM, and requires FlashInfer and Humming. The last would ask NVIDIA's server.
PRESENT = "has_flashinfer", "has_humming", "has_deep_gemm", "has_cutedsl", "has_nvidia_artifactory"
ABSENT = "b12x"
HUMMING_GEMMS = StrEnum("HUMMING_GEMMS", "INDEXED GROUPED_CONTIGUOUS GROUPED_MASKED")  # vLLM reads the names


def hide_hardware() -> None:
    """Keep vLLM from finding this machine's GPU or its own compiled code, so it answers alike anywhere."""
    import vllm.platforms
    from vllm.platforms.interface import UnspecifiedPlatform

    vllm.platforms._current_platform = vllm.platforms._current_platform or UnspecifiedPlatform()
    for name in COMPILED:
        sys.modules.setdefault(f"vllm.{name}", ModuleType(name))


@contextmanager
def on_gpu(capability: int, model: Any) -> Iterator[None]:
    """Simulate a GPU such as sm90 for the time of the block, serving a model of that transformers config."""
    hide_hardware()
    for name in CHOOSERS:
        importlib.import_module(f"vllm.{name}")
    from vllm.config import CompilationConfig, KernelConfig
    from vllm.config.attention import AttentionConfig
    from vllm.platforms import current_platform
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    generation = classmethod(lambda *_, **__: DeviceCapability(*divmod(capability, 10)))
    platform = type("Simulated", (CudaPlatformBase,), {"get_device_capability": generation})
    engine = mock.MagicMock(
        kernel_config=KernelConfig(), attention_config=AttentionConfig(), lora_config=None
    )
    engine.cache_config.cache_dtype = "fp8"  # only such a cache is asked about
    engine.compilation_config = CompilationConfig(custom_ops=["none"])
    engine.model_config = SimpleNamespace(
        dtype=torch.bfloat16,
        hf_text_config=model,
        hf_config=model,
        quantization_config=None,
        is_diffusion=False,
    )
    answers, real = _answers(capability), type(current_platform)
    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            for key, value in list(vars(module).items()) if name.partition(".")[0] == "vllm" else ():
                if key in answers or (key.startswith(PRESENT) and ABSENT not in key):
                    patches.enter_context(mock.patch.object(module, key, answers.get(key, lambda *_: True)))
                elif type(value).__name__ == "_lru_cache_wrapper":
                    value.cache_clear()
        patches.enter_context(mock.patch("vllm.config.vllm._current_vllm_config", engine))
        patches.enter_context(
            mock.patch.dict(vars(sys.modules["vllm.utils.humming"]), GemmType=HUMMING_GEMMS)
        )
        patches.callback(setattr, current_platform, "__class__", real)
        patches.callback(torch.set_default_dtype, torch.get_default_dtype())
        current_platform.__class__ = platform  # every module holds this one object
        torch.set_default_dtype(torch.bfloat16)  # as vLLM's loader does
        yield


def _answers(capability: int) -> dict[str, Any]:
    """Return what stands for compiled code and absent packages, by the names that vLLM asks them under."""
    since = {
        "cutlass_scaled_mm_supports_fp8": 89,
        "cutlass_scaled_mm_supports_block_fp8": 90,
        "cutlass_group_gemm_supported": 90,
        "cutlass_scaled_mm_supports_fp4": 100,
        "mxfp4_experts_quant_supported": 100,
    }
    answers: dict[str, Any] = {
        name: lambda *_, least=least: capability >= least for name, least in since.items()
    }
    return answers | {
        "CUTLASS_BLOCK_FP8_SUPPORTED": capability >= 90,
        "has_flashinfer_fp8_blockscale_gemm": lambda: capability == 90,
        "quant_key_to_input_schema": lambda _: None,  # which needs Humming's types, and takes MXFP4's key
        "get_tensor_model_parallel_rank": lambda: 0,
        "get_tensor_model_parallel_world_size": lambda: 1,
    }
