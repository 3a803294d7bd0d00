"""Keeping a calibrated base in a peft model's checkpoints, which by themselves hold only the adapters."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from hwqat.errors import UserError, first_few
from hwqat.terminal import say

FILE = "hwqat_base.safetensors"
VERSION = "1"
CALIBRATED = "_hwqat_is_calibrated"


def keep_calibration_with_adapters(model: nn.Module, plain: nn.Module) -> None:
    """Make any peft wrapper's `save_pretrained` and `load_adapter`, which Trainer calls, include the base."""
    for wrapper in (one for one in model.modules() if isinstance(one, PeftModel)):
        vars(wrapper).update(
            save_pretrained=partial(_save, wrapper, plain), load_adapter=partial(_load, wrapper, plain)
        )


def mark_calibrated(plain: nn.Module) -> None:
    vars(plain)[CALIBRATED] = True


def _save(wrapper: Any, plain: nn.Module, save_directory: str, *args: Any, **kwargs: Any) -> None:
    type(wrapper).save_pretrained(wrapper, save_directory, *args, **kwargs)
    if kwargs.get("is_main_process", True):
        tensors = {
            key: x.detach().cpu().contiguous()
            for key, x in _unsaved(plain, hasattr(plain, CALIBRATED)).items()
        }
        save_file(tensors, Path(save_directory, FILE), {"version": VERSION})


@torch.no_grad()
def _load(wrapper: Any, plain: nn.Module, model_id: str, *args: Any, **kwargs: Any) -> Any:
    if (file := Path(model_id, FILE)).is_file():
        stored, own = load_file(file), _unsaved(plain, with_weights=True)
        if odd := [key for key, x in stored.items() if key not in own or own[key].shape != x.shape]:
            raise UserError(
                f"{model_id} has no place for {first_few(odd)}. Call hwqat.prepare as that run did."
            )
        for key, x in stored.items():
            own[key].copy_(x)
        if stored.keys() - _unsaved(plain, with_weights=False).keys():
            mark_calibrated(plain)
    elif not hasattr(plain, CALIBRATED):
        say(f"Note: {model_id} holds only adapters. If its run was calibrated, call hwqat.calibrate first.")
    return type(wrapper).load_adapter(wrapper, model_id, *args, **kwargs)


def _unsaved(plain: nn.Module, with_weights: bool) -> dict[str, Tensor]:
    """Return the steps and scales, and the weights if asked. Of tied tensors, only one."""
    state = {id(x): (key, x) for key, x in reversed(plain.state_dict(keep_vars=True).items())}
    base = {key: x for key, x in state.values() if ".lora_" not in key}
    return (
        base
        if with_weights
        else {key: x for key, x in base.items() if not key.endswith((".weight", ".bias"))}
    )
