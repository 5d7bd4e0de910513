"""Runs Python in a new process without waiting for torch and the other libraries to be imported again.

The process is forked from a server that has imported those libraries, and nothing of nanoDG.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

LIBRARIES = (
    "torch torchvision timm sklearn.datasets sklearn.metrics sklearn.svm sklearn.manifold scipy.cluster.hierarchy"
)
LIBRARIES += " matplotlib.figure matplotlib.backends.backend_agg safetensors.torch torch.export"
CAN_FORK = sys.platform == "linux"
CONTEXT = multiprocessing.get_context("forkserver" if CAN_FORK else "spawn")
if CAN_FORK:
    CONTEXT.set_forkserver_preload(LIBRARIES.split())


def _as_python(words, cwd, env, streams):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY), number)
    installed = [entry for entry in sys.path if entry.startswith((sys.prefix, sys.base_prefix))]
    first = str(cwd) if words[0] in ("-c", "-m") else str(Path(words[0]).resolve().parent)
    sys.path[:] = [first, *map(os.path.abspath, env.get("PYTHONPATH", first).split(os.pathsep)), *installed]
    sys.argv[:] = words[1:] if words[0] in ("-c", "-m") else words
    if words[0] == "-c":
        exec(words[1], {"__name__": "__main__"})
    elif words[0] == "-m":
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], run_name="__main__")


def run(command, cwd=".", env=None, timeout=None, **_):
    """Like subprocess.run with its output captured as text, for a command that starts with Python."""
    words = [str(word) for word in command[1:] if word not in ("-X", "utf8")]
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("out", "err")]
        for stream in streams:
            stream.touch()
        process = CONTEXT.Process(
            target=_as_python, args=(words, Path(cwd).absolute(), dict(env or os.environ), streams)
        )
        process.start()
        process.join(timeout)
        process.kill()
        return subprocess.CompletedProcess(command, process.exitcode, *(path.read_text("utf-8") for path in streams))
