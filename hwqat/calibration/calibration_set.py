"""The float model on the calibration data, which the bit allocation and calibration both start from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hwqat.calibration.block_sequence import TOKENS_AT_ONCE, BlockSequence, Call, Inputs, probe_of
from hwqat.calibration.measuring_sensitivity import measure_sensitivity
from hwqat.calibration.sensitivity import Sensitivity
from hwqat.kernels.device import HOST
from hwqat.layers.replacing import holding
from hwqat.memory.activation_store import ActivationStore
from hwqat.models.prediction import LanguageModel
from hwqat.output.stage_cache import StageCache
from hwqat.plan_log import PlanLog

PHRASE = 8  # tokens
LEAST_PHRASES = 64  # fitted to fewer, a model is worse on other text than plain rounding is


@dataclass(frozen=True)
class CalibrationSet:
    model: LanguageModel
    batches: Sequence[Inputs]
    blocks: BlockSequence | None
    """If this is None, the data cannot be used, and calibration goes by the weights alone."""
    sensitivity: Sensitivity

    @classmethod
    @torch.no_grad()
    def of(
        cls, model: LanguageModel, batches: Sequence[Inputs], log: PlanLog, cache: StageCache
    ) -> "CalibrationSet":
        """Measure the float model's sensitivity on the batches, unless the cache has it."""
        if _distinct_phrases(batches) < LEAST_PHRASES:
            cause = "The data has too little that differs"
        elif blocks := BlockSequence.of(model, batches):
            found = cache.tensors(
                "sensitivity", lambda: measure_sensitivity(blocks.in_int8(), batches).flat()
            )
            return cls(model, batches, blocks, Sensitivity.from_flat(found))
        else:
            cause = "This model's blocks do not simply run one after another"
        log.note(f"{cause}, so calibration only searches the scales.")
        return cls(model, batches, None, Sensitivity(0))

    def for_blocks(self) -> "CalibrationSet":
        """Return the same tokens in the batches that blocks are calibrated on."""
        joined, most = list[Inputs](), tokens_at_once(self.model.context.device)
        for inputs in self.batches:
            last, ids = joined[-1] if joined else {}, inputs["input_ids"]
            are_alike = (
                last.keys() == inputs.keys() == {"input_ids"} and last["input_ids"].shape[1] == ids.shape[1]
            )
            if are_alike and last["input_ids"].numel() + ids.numel() <= most:
                joined[-1] = {"input_ids": torch.cat([last["input_ids"], ids])}
            else:
                joined.append(inputs)
        return replace(self, batches=joined)

    def calls(self) -> list[tuple[Call, ...]]:
        """Return for each block how it is called for a probe and for each batch, without hidden states."""
        batches = probe_of(self.batches[0]), *self.batches
        recorded = map(self.blocks.calls, batches) if self.blocks else ()
        bare = ([replace(one, hidden=torch.empty(0)) for one in own] for own in recorded)
        return list(zip(*bare, strict=True))

    def first_inputs(self, embedding: Tensor | None = None) -> ActivationStore:
        """Return what the first block is given, if the embedding has those values."""
        states = map(self.blocks.first_state, self.batches) if self.blocks else ()
        with holding(self.model.module.get_submodule(self.model.structure.embedding), "weight", embedding):
            return self.model.context.memory.activations(hidden.float() for hidden in states)


def tokens_at_once(device: torch.device) -> int:
    """Return the size of a block's batches. On an accelerator, each operator has a fixed cost."""
    return TOKENS_AT_ONCE if device == HOST else 4 * TOKENS_AT_ONCE


def _distinct_phrases(batches: Sequence[Inputs]) -> int:
    rows = (row for inputs in batches for row in inputs["input_ids"].tolist())
    return len({tuple(row[max(0, end - PHRASE) : end]) for row in rows for end in range(1, len(row) + 1)})
