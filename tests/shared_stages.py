"""Runs in different tests take each other's finished stages, which the cache's digests make safe."""

import os
import shutil
from contextlib import suppress
from tempfile import mkdtemp

from hwqat.output.manifest import MANIFEST, read_manifest
from hwqat.output.stage_cache import Entry, StageCache

# Those that a run moves, or keeps beside its checkpoints.
MODELS = "text", "endings", "float", "rounded", "calibrated", "answers"


def share_stages(patch, shared):
    find, store = StageCache.find, StageCache.store

    def find_anywhere(cache, name):
        found, kept = find(cache, name), shared / f"{name}-{cache.digest}"
        if found or not (cache.output and kept.exists()):
            return found
        entry = Entry(kept, read_manifest(kept))

        def copy(folder):
            shutil.copytree(kept, folder, ignore=shutil.ignore_patterns(MANIFEST), dirs_exist_ok=True)
            return entry.record

        return store(cache, name, copy, True) if name in MODELS else entry

    def store_for_all(cache, name, *rest):
        entry = store(cache, name, *rest)
        if name != "trained":
            with suppress(OSError):  # the other worker was first
                os.rename(
                    shutil.copytree(entry.folder, mkdtemp(dir=shared), dirs_exist_ok=True),
                    shared / entry.folder.name,
                )
        return entry

    patch.setattr(StageCache, "find", find_anywhere)
    patch.setattr(StageCache, "store", store_for_all)
