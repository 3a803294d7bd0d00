"""Reading the checkpoints of earlier releases. A run that one of them began goes on by today's method.

Method 1, of release 0.1.0, stored each learnt scale itself, had no scales for embeddings and experts, and
built only the language model of a wrapper. Method 2, of 0.2.0, had other names for some things.
"""

import re
from pathlib import Path
from typing import Any

import torch

from hwqat.distributed.dtensors import keep_rows, local_rows, whole
from hwqat.layers.qat_linear import QatLinear, scale_unit
from hwqat.layers.weight_quantizer import quantized_weights, stored_params
from hwqat.models.structure import ModelStructure
from hwqat.plan_log import PlanLog
from hwqat.sources.unwrapped import unwrapped_name, wrapper_paths
from hwqat.train.identity import Identity
from hwqat.train.optimizer import Updater
from hwqat.train.snapshot import Snapshot
from hwqat.train.torchao_optimizers import state_parts, state_values


def migrate_record(record: dict[str, Any], output: Path) -> dict[str, Any]:
    """Return a checkpoint's record with today's keys. Its `method` still says how its tensors are read."""
    record = record | {"run": migrate_identity(record["run"])}
    if (method := record.get("method", 1)) >= 3:
        return record
    has_model = (output / ".calibrated/config.json").exists()
    stages = {"text": ".baseline"} | ({"calibrated": ".calibrated"} if has_model else {})
    return record | {"method": method, "allocation": record.get("allotment"), "stages": stages}


def migrate_identity(record: dict[str, Any]) -> Identity:
    """Return a stored identity, with the values that its release took for keys that it left open."""
    settings = record["settings"]
    if "backward" in settings.get("quant", {}):
        settings = settings | {"quant": {"learn": "weights"} | settings["quant"]}
    return Identity.model_validate(record | {"settings": settings})


def excuse_changes(
    then: Identity, method: int, now: Identity, structure: ModelStructure, log: PlanLog
) -> Identity:
    """Return an earlier release's identity with its data as that is read today, and say what differs."""
    if method > 2:
        return then
    inputs, settings = dict(then.inputs), then.settings
    for key in "data.train", "data.eval":
        if now.settings["data"][key[5:]] == settings["data"][key[5:]] and inputs[key] != now.inputs[key]:
            inputs[key] = now.inputs[key]
            log.note(
                f"{key} gives other tokens than when the run began: it has changed, or the release that "
                "began the run misread it. The run goes on with it as it is read now."
            )
    if (
        method == 1
        and structure.sensitive
        and (settings["quant"].get("scheme") or (settings.get("lora") or {}).get("quantize_base"))
    ):
        log.note(
            "The release that began this run rounded small projections. From here on they stay in float."
        )
    if method == 1 and structure.towers:
        log.note("The result has the towers in float, though the release that began this run may not have.")
    return then.model_copy(update={"inputs": inputs})


def open_snapshot(folder: Path, method: int, structure: ModelStructure) -> Snapshot:
    return (
        _Method1(folder, structure) if method == 1 else _Method2(folder) if method == 2 else Snapshot(folder)
    )


class _Method2(Snapshot):
    def _name(self, name: str) -> str:
        return re.sub(r"(\.weight_rounding\.\w*)steps$", r"\1scales", name)


class _Method1(Snapshot):
    def __init__(self, folder: Path, structure: ModelStructure) -> None:
        super().__init__(folder)
        self._paths = wrapper_paths(structure)

    def _name(self, name: str) -> str:
        return name if f"model/{name}" in self._stored else unwrapped_name(self._paths, name)

    @torch.no_grad()
    def restore_model(self, model: Any) -> None:
        super().restore_model(model)
        for module, name, quantizer in quantized_weights(model):
            kernels = quantizer.by_weight[name]
            if isinstance(module, QatLinear):
                if module.scales is not None:
                    steps = whole(module.steps)
                    keep_rows(module.scales, (whole(module.scales) / steps - 1) * scale_unit(steps, kernels))
            elif quantizer.params(name):
                params = kernels.grid.params_by_range(kernels.layout.to_rows(whole(getattr(module, name))))
                for key, value in stored_params(name, params).items():
                    keep_rows(getattr(quantizer, key), value)

    @torch.no_grad()
    def restore_optimizer(self, model: Any, updater: Updater) -> None:
        """Fill the state, with the moments of the scales' gradients in the unit that the scales have now."""
        super().restore_optimizer(model, updater)
        for layer in model.modules():
            if isinstance(layer, QatLinear) and layer.scales is not None and layer.scales.requires_grad:
                steps = whole(layer.steps)
                rows = local_rows(layer.scales)
                stepped = updater.stepped[layer.scales]
                factor = (steps / scale_unit(steps, layer.kernels))[rows.start : rows.stop].to(stepped.device)
                for key, state in updater.optimizer.state[stepped].items():
                    if key != "step":
                        values = state_values(updater.optimizer, key, state_parts(state), stepped.shape)
                        state.copy_(values.to(factor) * factor ** (2 if key == "exp_avg_sq" else 1))
