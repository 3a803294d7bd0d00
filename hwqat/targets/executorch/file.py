"""One `.pte` file, which ExecuTorch's LLM runner takes as it is."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hwqat.config.schema import Quantization
from hwqat.errors import UserError
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import make_scheme
from hwqat.models.assignment import Assignment
from hwqat.models.spec import quiet
from hwqat.models.weights import Weights
from hwqat.sources.generation_settings import listed
from hwqat.targets.executorch.layers import FOUR_BITS, stored_codes
from hwqat.targets.executorch.lowering import lower
from hwqat.targets.executorch.runtime import predict
from hwqat.targets.executorch.storage import finder, sharing
from hwqat.targets.probe import FAR_TOKENS, Predicted, Probe
from hwqat.targets.target import Target
from hwqat.terminal import say

FAMILIES = ("gemma3_text", "granite", "llama", "mistral", "phi3", "qwen2", "qwen3", "smollm3")
CONTEXT = 2048  # the cache is allocated whole when the file is loaded
BLOCK = 32  # XNN_MIN_BLOCKSIZE


class PteFile(Target):
    is_file = True
    probe_tokens = FAR_TOKENS
    schemes = *FOUR_BITS, "w8a16"

    @property
    def context(self) -> int:
        """The tokens that the cache holds. LongRoPE takes other frequencies past its original length."""
        rope = self.spec.config.rope_parameters
        is_long = rope.get("rope_type") == "longrope"
        original = rope["original_max_position_embeddings"] if is_long else CONTEXT
        return min(CONTEXT, self.spec.context_length or CONTEXT, int(original))

    def held_as(self, scheme: Scheme) -> Scheme:
        if scheme.name == "w8a8":  # its inputs are symmetric, and XNNPACK's are not
            return make_scheme("w8a16", scheme.group_size, scheme.scale_dtype)
        return replace(scheme, scale_dtype=torch.bfloat16) if scheme.name in FOUR_BITS else scheme

    def holds(self, scheme: Scheme) -> bool:
        return self.held_as(scheme).name in self.schemes

    def refusal(self, scheme: Scheme, layer: str) -> str:
        return (
            f"ExecuTorch's XNNPACK cannot run {scheme.name}. It runs {', '.join(self.schemes)}. "
            "Make the model with target=executorch."
        )

    def check_settings(self, config: Quantization) -> None:
        if not config.positive_scales:
            raise UserError(
                "XNNPACK takes no negative scale, so target=executorch needs quant.positive_scales=true."
            )

    def check(self, assignment: Assignment | None) -> None:
        config = self.spec.config
        if config.model_type not in FAMILIES:
            raise UserError(f"hwqat writes {', '.join(FAMILIES)} for ExecuTorch, not {config.model_type}.")
        if not type(config).__module__.startswith("transformers."):
            raise UserError(
                f"{self.spec.name} runs code of its own, which hwqat cannot write for ExecuTorch."
            )
        for setting in "attn_logit_softcapping", "use_bidirectional_attention":
            if getattr(config, setting, None):
                raise UserError(f"ExecuTorch's attention cannot follow this model's {setting}.")
        super().check(assignment)
        self.notes = self.extra_heads_notes("The .pte file") + self.generation_notes("ExecuTorch")
        for scheme, _, _ in assignment.groups() if assignment else ():
            if scheme.group_size and (scheme.name not in FOUR_BITS or scheme.group_size % BLOCK):
                raise UserError(
                    f"ExecuTorch's XNNPACK cannot run {scheme}. It takes 4 bits in groups of a multiple of "
                    f"{BLOCK}, and 8 bits in whole rows. Make the model without quant.group_size."
                )

    def write(self, weights: Weights, path: Path) -> None:
        for key, weight in weights.items():
            if not (isinstance(weight, Tensor) or (weight.scales > 0).all()):
                raise UserError(
                    f"{key.removesuffix('.weight')} has negative scales, which ExecuTorch's XNNPACK does not "
                    "take. Make the model with target=executorch."
                )
        say("Lowering it for XNNPACK, which takes 15 seconds or more for each block")
        with quiet(), warnings.catch_warnings(action="ignore"):
            program: bytes | bytearray = lower(weights, self.context, self._constants(weights))
        structure = self.spec.structure
        if tied := structure.ties.get(f"{structure.head}.weight"):
            program = sharing(bytes(program), _as_stored(weights, tied)[0])
        path.write_bytes(program)
        self.notes.append(
            f"Its KV cache holds {self.context} tokens. The runner also needs the model's tokenizer.json."
        )

    def differences(self, weights: Weights, path: Path) -> list[str]:
        stored = finder(path)
        return [key for key in self.spec.structure.keys if not all(map(stored, _as_stored(weights, key)))]

    def run(self, path: Path, probe: Probe) -> Predicted:
        return predict(path, probe)

    def _constants(self, weights: Weights) -> dict[str, Any]:
        """Return what the runner asks the file for (extension/llm/runner/constants.h)."""
        constants = {
            "get_max_seq_len": self.context,
            "get_max_context_len": self.context,
            "get_vocab_size": self.spec.vocabulary,
            "get_bos_id": self.tokenizer.bos_token_id,
            "get_eos_ids": listed(self.generation_config(weights).eos_token_id) or None,
            "use_kv_cache": True,
            "use_sdpa_with_kv_cache": True,
            "enable_dynamic_shape": True,
        }
        return {name: value for name, value in constants.items() if value is not None}


def _as_stored(weights: Weights, key: str) -> list[bytes]:
    """Return the bytes of the weight's floats, or of its codes and its scales."""
    weight = weights.load(key)
    if isinstance(weight, Tensor):
        parts = [weight.float()]
    else:
        assert weights.assignment is not None
        scheme = weights.assignment.schemes[key]
        is_embedding = key == f"{weights.spec.structure.embedding}.weight"
        dtype = torch.bfloat16 if scheme.name in FOUR_BITS and not is_embedding else torch.float32
        parts = [stored_codes(weight, scheme), weight.scales.to(dtype)]
    return [part.contiguous().view(torch.uint8).numpy().tobytes() for part in parts]
