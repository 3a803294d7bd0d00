"""The choice of options within a size, against trying every combination."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwqat.budget.knapsack import MOST_CELLS, Knapsack


def problems(largest):
    option = st.tuples(st.integers(1, largest), st.floats(0, 1))
    return st.lists(st.lists(option, min_size=1, max_size=4), min_size=1, max_size=5)


def solved(lists, share):
    """The limit, and the size and loss of what is picked for it."""
    sizes, losses = ([[option[part] for option in own] for own in lists] for part in (0, 1))
    least, most = sum(map(min, sizes)), sum(map(max, sizes))
    limit, knapsack = least + round(share * (most - least)), Knapsack(sizes, losses)
    size, loss = map(
        sum, zip(*(own[n] for own, n in zip(lists, knapsack.pick(limit), strict=True)), strict=True)
    )
    assert knapsack.loss(limit) == pytest.approx(loss)
    return limit, size, loss


def least_loss(lists, limit):
    fitting = [picks for picks in product(*lists) if sum(size for size, _ in picks) <= limit]
    return min((sum(loss for _, loss in picks) for picks in fitting), default=float("inf"))


@given(problems(50), st.floats(0, 1.2))
def test_it_finds_the_least_loss_that_fits(lists, share):
    limit, size, loss = solved(lists, share)
    assert size <= limit
    assert loss == pytest.approx(least_loss(lists, limit))


@given(problems(10**10), st.floats(0, 1.2))
def test_with_huge_sizes_it_fits_and_gives_up_next_to_no_room(lists, share):
    limit, size, loss = solved(lists, share)
    assert size <= limit
    assert loss <= least_loss(lists, limit - 12 * 5 * 10**10 // MOST_CELLS) + 1e-9


def test_bytes_that_buy_nothing_are_not_spent():
    assert Knapsack([[9, 4]], [[0.5, 0.5]]).pick(100) == [1]
