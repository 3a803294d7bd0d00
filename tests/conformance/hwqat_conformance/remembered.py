"""Answers that every run works out again, and that a process of tests needs to work out only once."""

import pickle
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import pytest
from torch import Tensor

from hwqat.kernels import checked_backend, choosing
from hwqat.kernels.self_check import Faults, Trial, passing
from hwqat.models.spec import ModelSpec
from hwqat.plan_log import PlanLog
from hwqat.sources import opening
from hwqat.sources.accounting import check_tensors

_outlines: dict[object, Any] = {}
_pickles: dict[object, bytes] = {}
_accepted: set[object] = set()
_faults: dict[object, Faults] = {}


def remember_models(patch: pytest.MonkeyPatch) -> None:
    """Build each model without weights once, and check the same names and shapes against it once."""
    cached = vars(ModelSpec)["outline"]
    build_outline = cached.func

    def outline(spec: ModelSpec) -> Any:
        if spec.trust_remote_code:
            return build_outline(spec)
        if (key := _architecture(spec)) not in _outlines:
            _outlines[key] = build_outline(spec)
        return _outlines[key]

    def check_once(spec: ModelSpec, stored: Mapping[str, Tensor], packed: bool) -> None:
        key = _architecture(spec), packed, *((name, x.shape, x.dtype) for name, x in stored.items())
        if spec.trust_remote_code or key not in _accepted:
            check_tensors(spec, stored, packed)
            _accepted.add(key)

    patch.setattr(cached, "func", outline)
    for name in "skeleton", "without_weights":
        patch.setattr(ModelSpec, name, _copied(getattr(ModelSpec, name)))
    patch.setattr(opening, "check_tensors", check_once)


def remember_trials(patch: pytest.MonkeyPatch) -> None:
    """Try each kernel once at each size, and let later runs take that outcome."""

    def passing_once(kernels: Any, names: Iterable[str], trial: Trial, _: Faults, log: PlanLog) -> Any:
        known = _faults.setdefault((kernels.name, getattr(kernels, "fused_optimizer", None)), {})
        return passing(kernels, names, trial, known, log)

    for module in choosing, checked_backend:
        patch.setattr(module, "passing", passing_once)


def _copied(build: Callable[..., Any]) -> Callable[..., Any]:
    """Return `build`, made to give copies of what it has built before. Unpickling is the quickest copy."""

    def copied(spec: ModelSpec, *dtype: object) -> Any:
        key = build.__name__, _architecture(spec), spec.config.name_or_path, spec.dtype, dtype
        if key in _pickles:
            return pickle.loads(_pickles[key])
        model = build(spec, *dtype)
        if not spec.trust_remote_code:
            with suppress(pickle.PicklingError, AttributeError, TypeError):  # some families hold closures
                _pickles[key] = pickle.dumps(model)
        return model

    return copied


def _architecture(spec: ModelSpec) -> object:
    unread = "_name_or_path", "quantization_config", "hwqat"  # by `ModelSpec.skeleton`
    return type(spec.config), repr([item for item in vars(spec.config).items() if item[0] not in unread])
