"""The user's calibration batches, as the calls that calibration takes."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from hwqat.calibration.block_sequence import TOKENS_AT_ONCE, Inputs
from hwqat.errors import UserError
from hwqat.models.spec import ModelSpec
from hwqat.plan_log import PlanLog
from hwqat.sources.generation_settings import listed

INPUTS = ("input_ids", "position_ids", "token_type_ids")
UNDERSTOOD = {*INPUTS, "attention_mask", "labels"}  # calibration measures every token, labelled or not


def unpadded_batches(
    batches: Iterable[Tensor | Mapping[str, Any]],
    spec: ModelSpec,
    tokens: int,
    device: torch.device,
    log: PlanLog,
) -> list[Inputs]:
    """Return the first batches that hold `tokens` tokens. A padded row becomes a batch without padding."""
    found: list[Inputs] = []
    count, seen = 0, set[bytes]()
    for batch in [batches] if isinstance(batches, Tensor | Mapping) else batches:
        inputs, mask = _checked(batch, spec, log)
        is_new = torch.tensor(
            [_is_new(row[real], seen) for row, real in zip(inputs["input_ids"], mask, strict=True)]
        )
        if not is_new.all():
            log.note("Calibration reads a row only once, however often the batches repeat it.")
            inputs, mask = {key: x[is_new] for key, x in inputs.items()}, mask[is_new]
        if mask.all():
            rows = max(1, TOKENS_AT_ONCE // mask.shape[1])
            parts = [
                {key: x[start : start + rows] for key, x in inputs.items()}
                for start in range(0, len(mask), rows)
            ]
        else:
            parts = [
                {key: x[row, real][None] for key, x in inputs.items()}
                for row, real in enumerate(mask)
                if real.any()
            ]
        for part in parts:
            found.append({key: x.to(device) for key, x in part.items()})
            if (count := count + part["input_ids"].numel()) >= tokens:
                log.note(f"Calibration stops at {count:,} tokens, which prepare's calibration_tokens sets.")
                return found
    if not found:
        raise UserError("The calibration batches hold no token.")
    log.note(f"The calibration batches hold {count:,} tokens; {tokens:,} would fit this model better.")
    return found


def _is_new(row: Tensor, seen: set[bytes]) -> bool:
    before = len(seen)
    seen.add(row.numpy().tobytes())
    return len(seen) > before


def _checked(batch: Any, spec: ModelSpec, log: PlanLog) -> tuple[dict[str, Tensor], Tensor]:
    """Return the inputs as (rows, length) on the host, and which of their tokens are no padding."""
    given = batch if isinstance(batch, Mapping) else {"input_ids": batch}
    if unused := sorted(given.keys() - UNDERSTOOD):
        log.note(f"Calibration does not use the batches' {', '.join(unused)}.")
    try:
        tensors = {
            key: torch.atleast_2d(torch.as_tensor(given[key])).cpu()
            for key in given.keys() & UNDERSTOOD - {"labels"}
        }
        ids = tensors["input_ids"]
        tensors = {key: x.expand_as(ids) for key, x in tensors.items()}
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        expected = "token ids of (rows, length), or a mapping with such input_ids"
        raise UserError(f"A calibration batch should be {expected}: {error}") from error
    if (
        ids.ndim != 2
        or ids.is_floating_point()
        or not ids.numel()
        or ids.min() < 0
        or ids.max() >= spec.vocabulary
    ):
        raise UserError(
            f"A calibration batch should hold token ids below {spec.vocabulary:,}, as (rows, length)."
        )
    mask = tensors.pop("attention_mask", torch.ones_like(ids)).bool()
    bos = getattr(spec.config.get_text_config(), "bos_token_id", None)
    if isinstance(bos, int) and bos not in listed(
        getattr(spec.config.get_text_config(), "eos_token_id", None)
    ):
        is_bos = (ids == bos) & mask
        if (is_spare := is_bos & is_bos.roll(-1, 1) & (mask.cumsum(1) == 1)).any():
            log.note("Some rows begin with two BOS tokens. Calibration reads one, and training should too.")
            mask = mask & ~is_spare
    return {key: x.long() for key, x in tensors.items()}, mask
