"""Finding the installed backends, and choosing one for `--device`."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from importlib.metadata import EntryPoint
from typing import TYPE_CHECKING, Literal

from hwqat.backend import extensions
from hwqat.backend.entry_points import entry_points
from hwqat.errors import UserError, suggestion

if TYPE_CHECKING:
    from hwqat.backend.facade import Backend

GROUP = "hwqat.backends"
SIMULATIONS = "hwqat.simulations"  # by backend: a function that returns its plugin on a simulated device
SIMULATE = "HWQAT_SIMULATE"  # the environment variable that names the backend to simulate


@dataclass(frozen=True)
class Installed:
    """An entry point, and what came of loading and probing it."""

    name: str
    status: Literal["available", "unavailable", "broken"]
    backend: Backend | None = None
    reason: str = ""
    remedy: str = ""


def discover(only: str | None = None) -> list[Installed]:
    """Load and probe each backend by itself, so that a broken one costs the others nothing."""
    # Of two with one name the first stands: hwqat's own, or else the first by package name.
    points = [(p, _package(p)) for p in entry_points(group=GROUP) if only in (None, p.name)]
    points.sort(key=lambda pair: (pair[0].name, pair[1] != "hwqat", pair[1]))
    stand_in = simulation(simulated()) if simulated() else None
    owners: dict[str, str] = {}
    found = []
    for point, package in points:
        if point.name in owners:
            reason = f"{package} duplicates the name {point.name}, which {owners[point.name]} has"
            found.append(Installed(point.name, "broken", reason=reason, remedy="Uninstall one of the two."))
        else:
            owners[point.name] = package
            with extensions.visible():
                found.append(_load(point, stand_in if point.name == simulated() else None))
    return found


def find(name: str) -> Installed:
    """Return the backend of this name, whether it works or not."""
    if found := discover(only=name) or discover(only=name.lower()):
        return found[0]
    names = entry_points(group=GROUP).names
    raise UserError(f"No backend named {name} is installed. {suggestion(name, names)}")


def simulated() -> str:
    """Return the name of the backend that this process simulates, if any."""
    return os.environ.get(SIMULATE, "")


def simulation(name: str) -> EntryPoint:
    points = entry_points(group=SIMULATIONS)
    if name not in points.names:
        raise UserError(f"No simulation of {name} is installed. {suggestion(name, points.names)}")
    return points[name]


def select(device: str) -> Backend:
    """Return the backend for `auto`, `NAME` or `NAME:INDEX`."""
    if device.lower() == "auto":
        installed = discover()
        usable = [one.backend for one in installed if one.backend and one.status == "available"]
        if not usable:
            raise UserError("No backend is usable. `hwqat backends list` gives the reasons.")
        best = max(usable, key=lambda backend: backend.info.priority)
        notes = [
            f"--device auto passed over {one.name}: {one.reason.rstrip('.')}. {one.remedy}".strip()
            for one in installed
            if one.status == "broken" or (one.reason and one.backend and one.backend.probe.is_faulty)
        ]
        best.probe = replace(best.probe, notes=(*best.probe.notes, *notes))  # which the plan repeats
        return best
    name, colon, index = device.partition(":")
    one = find(name)
    if one.backend is None or one.status != "available":
        raise UserError(f"--device {name} is {one.status}: {one.reason.rstrip('.')}.\n{one.remedy}".strip())
    if not colon:
        return one.backend
    count = len(one.backend.probe.devices)
    if not index.isdecimal() or int(index) >= count:
        raise UserError(f"--device {device}: {name} has {count} device(s), numbered from 0.")
    return type(one.backend)(one.backend.plugin, int(index))


def _package(point: EntryPoint) -> str:
    return point.dist.name if point.dist else point.module


def _load(point: EntryPoint, stand_in: EntryPoint | None) -> Installed:
    from hwqat.backend.facade import Backend

    try:
        backend = Backend(stand_in.load()() if stand_in else point.load())
        if backend.name != point.name:
            raise ValueError(f"it calls itself {backend.name}, but its entry point is named {point.name}")
        probe = backend.probe
        if probe.devices:
            return Installed(point.name, "available", backend)
    except (Exception, SystemExit) as error:
        reason = f"{type(error).__name__}: {error}"
        return Installed(point.name, "broken", reason=reason, remedy=f"Mend or uninstall {_package(point)}.")
    reason = probe.reason or "it found no device"
    return Installed(point.name, "unavailable", backend, reason, probe.remedy or backend.info.install_hint)
