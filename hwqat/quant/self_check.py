"""Holding a backend's kernels against the reference before they are trusted."""

from dataclasses import replace

import torch

from hwqat.backend.answers import QuantKernels
from hwqat.backend.plan import Plan
from hwqat.quant import reference
from hwqat.quant.schemes import Scheme

ROWS = 16


def self_check(
    offer: QuantKernels, scheme: Scheme, out_features: int, in_features: int, plan: Plan
) -> QuantKernels:
    """`offer` without the kernels that differ from the reference, which runs on the host."""
    sample = torch.randn(min(ROWS, out_features), in_features, generator=torch.Generator().manual_seed(0))
    for field, expected in (
        ("fake_quantize_weight", reference.fake_quantize_weight),
        ("fake_quantize_activations", reference.fake_quantize_activations),
    ):
        kernel = getattr(offer, field)
        if kernel and not torch.equal(
            kernel(sample.to(plan.device)).cpu(), expected(sample, scheme, plan.dtype)
        ):
            plan.note(f"{field} of {offer.name} failed its self-check; the reference runs instead.")
            offer = replace(offer, **{field: None})  # type: ignore[arg-type]
    return offer
