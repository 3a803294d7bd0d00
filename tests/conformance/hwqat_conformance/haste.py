"""What a process of tests can do without."""

import gc
import os


def hasten() -> None:
    gc.set_threshold(10_000, 10, 1000)  # the libraries' million objects make each search for garbage slow
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # its threads take longer than reading a tiny model
    os.fsync = lambda fd: None  # no test cuts the power, and waiting is a tenth of a run
