"""Samples packed into rows, and the order in which steps take those."""

from hypothesis import given
from hypothesis import strategies as st

from hwqat.data.batches import Order
from hwqat.data.samples import Corpus, Sample, pack


@given(st.lists(st.integers(1, 20), max_size=150))
def test_packing_keeps_every_sample_whole_and_no_label_crosses(lengths):
    samples = [Sample.of([n] * length) for n, length in enumerate(lengths)]
    rows = list(pack(samples, 20))
    parts = sorted((part for row in rows for part in row.parts()), key=lambda part: part.table[0, 0])
    assert [part.table.tolist() for part in parts] == [sample.table.tolist() for sample in samples]
    assert all(len(row) <= 20 for row in rows)
    assert all(part.table[1, 0] == -100 for part in parts)


@given(st.integers(1, 30), st.integers(1, 8), st.integers(0, 3))
def test_each_epoch_has_every_row_once(count, size, epoch):
    order = Order(Corpus(Sample.of([n, n]) for n in range(count)), size, seed=0, shuffle=True)
    steps = range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)
    assert sorted(row.table[0, 0] for step in steps for row in order.rows(step)) == list(range(count))
