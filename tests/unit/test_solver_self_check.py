"""A faulty solver kernel is noticed, and the reference takes its place."""

from dataclasses import replace

import pytest
import torch

from hwqat.grids.residuals import residual_sums
from hwqat.kernels.solver import Solver, add_products, round_columns, round_vectors
from hwqat.plan_log import PlanLog
from hwqat.plugin import SolverKernels, hookimpl
from hwqat_cpu import plugin as cpu
from shortcuts import on_cpu


def spanning(levels):
    return tuple(range(int(levels[0]), int(levels[-1]) + 1))


FAULTS = {
    "overwrites": ("add_products", lambda sums, *rest: add_products(sums.zero_(), *rest)),
    "no weights": ("add_products", lambda sums, a, b, w: add_products(sums, a, b, torch.ones_like(w))),
    "one importance": ("residual_sums", lambda x, shares, *rest: residual_sums(x, shares[:1], *rest)),
    "no zeros": ("residual_sums", lambda *given: residual_sums(*given[:3], None, *given[4:])),
    "no table": ("round_columns", lambda *given: round_columns(*given[:5], spanning(given[5]))),
    "transposed feed": ("round_columns", lambda t, m, feed, *rest: round_columns(t, m, feed.mT, *rest)),
    "no feed": ("round_vectors", lambda x, shares, _, codebook: round_vectors(x, shares, None, codebook)),
    "even importance": ("round_vectors", lambda x, shares, *rest: round_vectors(x, shares * 0 + 1, *rest)),
    "moves a copy": (
        "round_columns",
        lambda target, moved, *rest: round_columns(target, moved.clone(), *rest),
    ),
}


def chosen(monkeypatch, dtype="bf16", **kernels):
    offer = replace(SolverKernels(name="mock"), **kernels)
    monkeypatch.setattr(cpu, "hwqat_solver_kernels", hookimpl(lambda: offer))
    solver = on_cpu(dtype, log=(log := PlanLog())).solver
    return solver, [note for note in log.for_report()["notes"] if "self-check" in note]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_dropped(monkeypatch, fault):
    name, faulty = FAULTS[fault]
    solver, (note,) = chosen(monkeypatch, **{name: faulty})
    assert solver == Solver()
    assert f"{name} of mock failed its self-check (its values differ" in note


def test_a_kernel_that_ignores_the_parity_of_signs_is_dropped(monkeypatch):
    def free(x, shares, feed, codebook):
        return round_vectors(x, shares, feed, replace(codebook, signs=codebook.signs.replace("even", "free")))

    solver, (note,) = chosen(monkeypatch, round_vectors=free)
    assert solver == Solver()
    assert "its codes are not in the codebook" in note


@pytest.mark.parametrize(("dtype", "is_used"), [("bf16", True), ("fp32", False)])
def test_sound_products_are_used_unless_exact_ones_are_asked_for(monkeypatch, dtype, is_used):
    solver, notes = chosen(monkeypatch, dtype, add_products=lambda *given: add_products(*given))
    assert (solver.add_products is not add_products, notes) == (is_used, [])
