import os
from functools import cache
from itertools import groupby
from pathlib import Path

import pytest
import torch

from emulation.on_qemu import CPUS, OnQemu
from hwqat.config.schema import TrainData
from hwqat.data.splits import read_splits
from hwqat.data.tokenizing import Tokenizing
from hwqat.output.report import PlanRecord
from hwqat.plan_log import PlanLog
from hwqat.sources.source import ModelSource
from hwqat_cpu import library

ARM, SANITIZED = map(os.environ.get, ("HWQAT_ARM_KERNELS", "HWQAT_SANITIZED_KERNELS"))
if SANITIZED:
    library.FOLDER = Path(SANITIZED)


@cache
def builds():
    if ARM:
        return [OnQemu(name, ARM) for name in CPUS]
    found = {one.instruction_set: one for one in library.libraries()}
    assert found, f"there are no kernels in {library.FOLDER}"
    if SANITIZED and "avx2" in found:  # there AVX-VNNI's instruction is emulated
        found["avxvnni"] = library.Library("avxvnni")
    return list(found.values())


def pytest_generate_tests(metafunc):
    """`isa` is the library of each instruction set that this CPU runs, or that qemu does."""
    if "isa" in metafunc.fixturenames:
        names = {one.instruction_set for one in builds()}
        # These have all but their dot products from another build.
        repeats = {"avxvnni", "i8mm", *["portable"] * ("dotprod" in names)}
        wanted = names if metafunc.definition.get_closest_marker("dot_products") else names - repeats
        chosen = [one for one in builds() if one.instruction_set in wanted]
        metafunc.parametrize("isa", chosen, ids=lambda one: one.instruction_set)


@pytest.fixture
def on_threads():
    def on_threads(count, work):
        before = torch.get_num_threads()
        torch.set_num_threads(count)
        try:
            return work()
        finally:
            torch.set_num_threads(before)

    return on_threads


@pytest.fixture
def read(assets, tmp_path):
    """Write a data file and read it as a run does. Return its samples' tables."""
    source = ModelSource(assets.model)

    def read(name, content=None, pairs=False, **settings):
        if content is not None:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        names = [str(tmp_path / one) for one in name.split()]
        config, log = (
            TrainData(**{"train": names, "eval": names[0] if pairs else assets.text} | settings),
            PlanLog(),
        )
        read.splits = read_splits(config, Tokenizing(config, source.tokenizer, 320, 256, log, pairs), log)
        read.plan = PlanRecord.model_validate(log.for_report())
        return [sample.table.tolist() for sample in read.splits.train]

    def marked(*args, **settings):
        """All the text, with what is learnt in brackets."""
        text = ""
        for ids, labels, _ in read(*args, **settings):
            for on, run in groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] >= 0):
                text += ("[{}]" if on else "{}").format(source.tokenizer.decode([token for token, _ in run]))
        return text.replace("<|start|>", "").replace("<|end|>", "/").replace("\n", " ").strip()

    read.tokenizer, read.marked = source.tokenizer, marked
    return read
