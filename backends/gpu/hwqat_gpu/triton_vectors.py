"""Rounding to a codebook of vectors in Triton: one launch, which compares each run with every entry."""

# Triton reads a kernel's annotations as its own types, and its decorator has none.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwqat.plugin import VectorCodebook
from hwqat_gpu.triton_kernel import ROOM, tile


@triton.jit
def _nearest_entry(
    x, shares, place, entries, ENTRIES: tl.constexpr, LENGTH: tl.constexpr, SHELF: tl.constexpr
):
    """Return the nearest entry to each column of x, whose rows are for the entry's values at `place`."""
    least, chosen = tl.full((x.shape[1],), float("inf"), tl.float32), tl.zeros((x.shape[1],), tl.int32)
    for start in range(0, ENTRIES, SHELF):
        entry = start + tl.arange(0, SHELF)[None, :]
        values = tl.load(entries + tl.minimum(entry, ENTRIES - 1) * LENGTH + place)
        gaps = x[:, :, None] - values[:, None, :]
        losses = tl.sum(gaps * gaps * shares[:, :, None], 0)
        loss = tl.min(losses, 1)
        first = tl.min(tl.where(losses == loss[:, None], entry, ENTRIES - 1), 1)
        chosen = tl.where(loss < least, first, chosen)
        least = tl.minimum(loss, least)
    return tl.load(entries + chosen[None, :] * LENGTH + place)


@triton.jit
def round_runs_in_turn(
    groups,
    importance,
    feed,
    entries,
    codes,
    losses,
    count,
    SIZE: tl.constexpr,
    ENTRIES: tl.constexpr,
    LENGTH: tl.constexpr,
    SIGNS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHELF: tl.constexpr,
):
    """Round COLUMNS groups of one item. Their errors stay in registers."""
    tiles = tl.cdiv(count, COLUMNS)
    item = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, place, source = column < count, tl.arange(0, 8)[:, None], tl.arange(0, SIZE)[:, None]
    errors, total = tl.zeros((SIZE, COLUMNS), tl.float32), tl.zeros((1, COLUMNS), tl.float32)
    for run in range(0, SIZE, 8):
        row = item * SIZE + run + place
        target = tl.load(groups + row * count + column, mask=inside, other=0.0)
        shares, moved = tl.load(importance + row), target
        if feed is not None:  # the errors of the later runs are still zero
            gains = tl.load(feed + row * SIZE + tl.arange(0, SIZE)[None, :])
            moved += tl.sum(gains[:, :, None] * errors[None, :, :], 1)
        minus = (moved < 0).to(tl.int32) * (SIGNS != "none")
        if SIGNS == "even":
            pulls = tl.abs(moved) * shares
            weakest = tl.min(tl.where(pulls == tl.min(pulls, 0, keep_dims=True), place, 7), 0, keep_dims=True)
            minus ^= tl.where(place == weakest, tl.sum(minus, 0, keep_dims=True) & 1, 0)
        signs, code = 1.0 - 2.0 * minus.to(tl.float32), target
        for part in tl.static_range(8 // LENGTH):
            own = place // LENGTH == part
            found = _nearest_entry(
                moved * signs, tl.where(own, shares, 0.0), place % LENGTH, entries, ENTRIES, LENGTH, SHELF
            )
            code = tl.where(own, found * signs, code)
        tl.store(codes + row * count + column, code, mask=inside)
        total += tl.sum((moved - code) * (moved - code) * shares, 0, keep_dims=True)
        repeated = tl.reshape(
            tl.broadcast_to((target - code)[None, :, :], (SIZE // 8, 8, COLUMNS)), (SIZE, COLUMNS)
        )
        errors = tl.where(source // 8 == run // 8, repeated, errors)
    tl.store(losses + item * count + column, total, mask=inside)


def round_vectors(
    groups: Tensor, importance: Tensor, feed: Tensor | None, codebook: VectorCodebook
) -> tuple[Tensor, Tensor]:
    (batch, size, count), entries = groups.shape, _entries(codebook, groups.device)
    codes, losses = torch.empty_like(groups), groups.new_empty(batch, count)
    columns = tile(count, 128, 256)
    shelf = tile(len(entries), 8, ROOM // columns)
    launch = round_runs_in_turn[(batch * triton.cdiv(count, columns),)]
    launch(
        groups,
        importance,
        feed,
        entries,
        codes,
        losses,
        count,
        size,
        *entries.shape,
        codebook.signs,
        columns,
        shelf,
    )
    return codes, losses


@cache
def _entries(codebook: VectorCodebook, device: torch.device) -> Tensor:
    return codebook.entries.to(device, torch.float32)
