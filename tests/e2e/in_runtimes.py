"""For the tests that need a runtime which hwqat calls in a process of its own."""

from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from unittest import mock

import pytest

from hwqat.config.schema import Quantization
from hwqat.sources.source import ModelSource
from hwqat.targets import own_process
from hwqat.targets.assigning import assign
from hwqat.targets.saving import save_model


@cache
def _process(packages):
    return ProcessPoolExecutor(1, get_context("spawn"))


def needs(*packages, shares_a_process=True):
    """Importing a runtime takes far longer than a test, so they all call into one process."""

    def call(function, *arguments):
        return _process(packages).submit(function, *arguments).result()

    def decorate(test):
        absent = own_process.not_installed(packages)
        test = mock.patch.object(own_process, "call", call)(test) if shares_a_process else test
        return pytest.mark.runtimes(pytest.mark.skipif(bool(absent), reason=f"needs {absent}")(test))

    return decorate


def quantized(source, folder, **settings):
    source = ModelSource(source)
    assignment = assign(source, Quantization(**settings))
    folder.mkdir()
    save_model(source.load_with_transformers(), source, assignment, source.tokenizer, folder)
    return folder


@cache
def _mlx_tokenizer(folder):
    from mlx_lm.utils import load_tokenizer

    return load_tokenizer(folder)


def tokens_in_mlx(folder, text):
    return _mlx_tokenizer(folder).encode(text, add_special_tokens=False)


def tokens_in_vllm(folder, text):
    from vllm.tokenizers import cached_get_tokenizer

    return cached_get_tokenizer(str(folder)).encode(text, add_special_tokens=False)
