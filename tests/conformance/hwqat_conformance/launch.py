"""Running the suite under pytest, in a process for each backend: torch has room for one accelerator."""

import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import entry_points
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

from hwqat.backend import discovery
from hwqat.errors import UserError
from hwqat.terminal import say
from hwqat_conformance.results import Column, Result, Status, Target

SUITE = Path(__file__).parent
BAD_USAGE, NOTHING_SELECTED = 4, 5  # pytest's exit statuses


def targets(names: Sequence[str], simulate: Sequence[str]) -> list[Target]:
    """The backends that are named, or else all that are installed."""
    for name in simulate:
        discovery.simulation(name)
    everything = not (names or simulate)
    found = []
    for name in sorted(entry_points(group=discovery.GROUP).names) if everything else names:
        one = discovery.find(name)
        absence = "" if one.status == "available" else f"{one.reason.rstrip('.')}. {one.remedy}".strip()
        found.append(Target(name, name == discovery.simulated(), not everything, absence))
    return list(dict.fromkeys(found + [Target(name, simulated=True) for name in simulate]))


def check(targets: Sequence[Target], keyword: str, jobs: int) -> list[Column]:
    workers = max(1, jobs // max(1, sum(not target.absence for target in targets)))
    with TemporaryDirectory(prefix="hwqat-check-") as folder, ThreadPoolExecutor(jobs) as pool:
        return list(pool.map(lambda target: _check(target, keyword, workers, Path(folder)), targets))


def _check(target: Target, keyword: str, workers: int, folder: Path) -> Column:
    if target.absence:
        return Column(target, (Result("backend", "available", "unavailable", target.absence),))
    say(f"Checking {target.label}")
    report = folder / f"{target.label}.xml"
    command = [sys.executable, "-m", "pytest", str(SUITE), "-c", str(SUITE / "pytest.ini"), "-k", keyword]
    command += [f"--backend={target.name}", f"--shared={folder}", f"--junitxml={report}"]
    # Even one worker keeps a kernel that crashes from taking the other checks with it.
    command += ["-p", "xdist.plugin", f"-n={workers}", f"--basetemp={folder / target.label}"]
    environment = os.environ | {
        discovery.SIMULATE: target.name if target.simulated else "",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "PYTEST_ADDOPTS": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    run = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if keyword and run.returncode in (BAD_USAGE, NOTHING_SELECTED):
        raise UserError(f"-k {keyword!r} selects no check.")
    results = (
        sorted(map(_result, ElementTree.parse(report).iter("testcase")), key=lambda r: r.check)
        if report.exists()
        else []
    )
    if run.returncode and not any(result.status == "failed" for result in results):
        output = (run.stdout + run.stderr).strip()
        reason = f"pytest ended with status {run.returncode}"
        results.append(Result("backend", "pytest", "failed", reason, output))
    return Column(target, tuple(results))


def _result(case: ElementTree.Element) -> Result:
    outcomes: dict[str, Status] = {"failure": "failed", "error": "failed", "skipped": "unsupported"}
    outcome = next((child for child in case if child.tag in outcomes), None)
    status: Status = "passed" if outcome is None else outcomes[outcome.tag]
    return Result(
        group=case.get("classname", "").rpartition(".")[2].removeprefix("test_") or "backend",
        check=case.get("name", "").removeprefix("test_"),
        status=status,
        reason="" if outcome is None else outcome.get("message", "").strip().partition("\n")[0],
        details=(outcome.text or "") if outcome is not None and status == "failed" else "",
        seconds=float(case.get("time", 0)),
    )
