"""Taking a tiny model of one of transformers' types through `quantize` and `qat`, and loading the results."""

import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import AutoConfig
from transformers.models.auto import modeling_auto

import hwqat
from hwqat.backend.discovery import select
from hwqat.inference.model import inference_model
from hwqat.kernels.device import DeviceContext
from hwqat.models.spec import auto_class, quiet
from hwqat.output.report import Report
from hwqat.plan_log import PlanLog
from hwqat.sources.source import ModelSource
from hwqat.targets.saving import read_weights
from hwqat.testing import make_model
from hwqat.testing.configs import tiny_config

MOST_PARAMETERS = 10**8
MOST_HARM = 4  # a few tokens fit a random model badly, but not so badly as a broken block would
IDS = torch.arange(2, 26).view(1, -1)


@dataclass(frozen=True)
class Outcome:
    family: str
    status: Literal["passed", "refused", "failed", "not built"]
    remark: str = ""
    """The cause, or for one that passed what is particular to its run."""


def families() -> list[str]:
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return sorted({*causal, *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})


def survey(family: str, text: str, folder: Path) -> Outcome:
    """`text` is a data file. A refusal counts as one only if a dry run gives it."""
    try:
        model = _built(family, folder / "float")
    except Exception as error:
        return Outcome(family, "not built", _first_line(error))
    config = {"model": model, "dtype": "fp32", "report_samples": 0, "data.train": text}
    config |= {"data.max_seq_len": 32, "data.max_eval_tokens": 32, "quant.calibration_tokens": 128}
    trained = {"train.steps": 2, "train.save_every": 0}
    try:
        if "Use quant.scheme=w4a16" in (refusal := _refusal(config) or ""):
            refusal = _refusal(config := config | {"quant.scheme": "w4a16"}) or ""
        if refusal:
            return Outcome(family, "refused", refusal.replace(model, "It"))
        if fault := _own_fault(model):
            return Outcome(family, "not built", fault)
        reports, source = [], ModelSource(model)
        for recipe, more in ("quantize", {}), ("qat", trained):
            reports.append(hwqat.run(recipe, "cpu", config | more | {"output_dir": str(folder / recipe)}))
            _check_loads(source, str(folder / recipe / "model"))
        _check_calibration(reports[0])
    except Exception as error:
        return Outcome(family, "failed", _first_line(error))
    finally:
        shutil.rmtree(folder)
    notes = " ".join(reports[0].plan.notes)
    remarks = {
        "w4a16 only": "quant.scheme" in config,
        "experts in float": "experts in float" in reports[0].plan.decisions["scheme"],
        "scales searched only": "only searches the scales" in notes,
    }
    return Outcome(family, "passed", ", ".join(name for name, holds in remarks.items() if holds))


def _built(family: str, folder: Path) -> str:
    with torch.device("meta"), quiet():
        config = tiny_config(family, {})
        if auto_class(config).from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("its config does not shrink")
    model = make_model(folder, family)
    _loaded(model)
    return model


@torch.no_grad()
def _own_fault(folder: str) -> str | None:
    """Why transformers alone cannot run the float model: its shrunk sizes do not fit together."""
    try:
        _loaded(folder)(input_ids=IDS, use_cache=False)
    except RuntimeError as error:
        return _first_line(error)
    return None


def _refusal(config: dict[str, Any]) -> str | None:
    try:
        hwqat.run("quantize", "cpu", config, dry_run=True)
    except hwqat.UserError as error:
        return str(error)
    return None


def _check_calibration(report: Report) -> None:
    assert report.quality
    rounded, calibrated = (one and one.kl for one in (report.quality.ptq, report.quality.calibrated))
    if rounded and calibrated and calibrated > MOST_HARM * rounded + 1e-4:
        raise ValueError(f"calibration takes the KL from {rounded:.2g} to {calibrated:.2g}")


def _loaded(folder: str) -> Any:
    """By transformers alone."""
    with quiet():
        auto = auto_class(AutoConfig.from_pretrained(folder))
        model, info = auto.from_pretrained(folder, output_loading_info=True, use_kernels=False)
    if odd := [*info["missing_keys"], *info["unexpected_keys"]]:
        raise ValueError(f"transformers finds {min(odd)} missing or unexpected")
    return model


@torch.no_grad()
def _check_loads(before: ModelSource, result: str) -> None:
    """With the source's class and tensors, and with the logits that hwqat itself computes."""
    after = ModelSource(result)
    if before.structure.shapes != after.structure.shapes:
        raise ValueError("the result has other tensors than its source")
    with quiet():
        theirs = _loaded(result)(input_ids=IDS, use_cache=False).logits
    ours = inference_model(after, read_weights(after), _reference()).module(input_ids=IDS, use_cache=False)
    # The median, because a last bit may flip an activation's code or a token's expert.
    if not (gap := ((ours.logits - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median()) < 0.05:
        raise ValueError(f"transformers computes other logits from the result, by {gap:.2g}")


@cache
def _reference() -> DeviceContext:
    return DeviceContext.open(select("cpu"), PlanLog(), "fp32", native=False)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
