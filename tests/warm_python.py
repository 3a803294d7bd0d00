"""`subprocess.run` for Python commands, in a fork of a process that has imported torch already."""

import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory


def run_warm(command, env=None, **_):
    """Run `python -c`, `python -m` or a script, and return it finished, with its output as text."""
    multiprocessing.set_forkserver_preload(["hwqat_conformance.warm"])
    # A worker of pytest-xdist would start cold.
    words = ["-n=0" if str(word).startswith("-n=") else str(word) for word in command[1:]]
    with TemporaryDirectory() as folder:
        logs = Path(folder, "stdout"), Path(folder, "stderr")
        given = words, dict(env or os.environ), logs
        (process := multiprocessing.get_context("forkserver").Process(target=_main, args=given)).start()
        process.join()
        return subprocess.CompletedProcess(command, process.exitcode, *(log.read_text() for log in logs))


def _main(words, environment, logs):
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = words[1:] if words[0] in ("-c", "-m") else words
    if words[0] == "-c":
        exec(words[1], {"__name__": "__main__"})
    elif words[0] == "-m":
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], run_name="__main__")
