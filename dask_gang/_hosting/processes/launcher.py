"""Starts a worker's children: on Linux from a template, and elsewhere as new interpreters."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

from dask_gang._errors import GangError
from dask_gang._hosting.processes import child, template
from dask_gang._hosting.processes.monitor import Descriptors
from dask_gang._runtime import settings

#: Variables that begin like this are read when the interpreter or a library is loaded. So each
#: set of their values needs a template of its own. CUDA reads its own later, at its first use.
_READ_ON_LOAD = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "BLIS_", "NUMEXPR_"),
    *("LD_", "MALLOC_", "GLIBC_", "PYTHON", "LANG", "LC_", "TZ", "TMPDIR"),
    *("NPY_", "NUMPY_", "SCIPY_", "SKLEARN_", "PANDAS_", "ARROW_", "TORCH", "PYTORCH_", "ATEN_"),
)
_MOST_TEMPLATES = 4
_PROGRAM = (
    "import json, sys; sys.path[:], function, args = json.loads(sys.argv.pop()); "
    f"import {template.__name__} as template; getattr(template, function)(*args)"
)


class Launcher:
    def __init__(self, modules: Sequence[str]) -> None:
        """``modules`` are those of the services that a child has."""
        self._modules = [child.__name__, *modules]
        #: The one that was used last comes last.
        self._templates: dict[object, tuple[subprocess.Popen[bytes], socket.socket]] = {}
        self._started: list[subprocess.Popen[bytes]] = []

    def launch(self, env: Mapping[str, str], descriptors: Descriptors) -> None:
        """Have a child started, without waiting for it. ``env`` is all of its environment."""
        if sys.platform != "linux" or not settings.PROCESSES_FORK.get():
            self._start(env, descriptors, "run_one", descriptors)
            return
        early = {name: value for name, value in env.items() if name.startswith(_READ_ON_LOAD)}
        key = frozenset(early.items())
        if key in self._templates and self._templates[key][0].poll() is not None:
            self._templates.pop(key)[1].close()
        known = key in self._templates
        self._templates[key] = self._templates.pop(key) if known else self._start_template(early)
        socket.send_fds(self._templates[key][1], [b"+"], descriptors)
        if len(self._templates) > _MOST_TEMPLATES:
            # It serves the requests that it has, and then ends. Its children do not need it.
            self._templates.pop(next(iter(self._templates)))[1].close()

    def reap(self) -> None:
        self._started = [process for process in self._started if process.poll() is None]

    def close(self) -> None:
        while self._templates:
            process, requests = self._templates.popitem()[1]
            requests.close()
            process.kill()
            process.wait()
        self.reap()

    def _start_template(
        self, early: Mapping[str, str]
    ) -> tuple[subprocess.Popen[bytes], socket.socket]:
        libraries = settings.PROCESSES_PRELOAD.get()
        ours, theirs = socket.socketpair()
        with theirs:
            requests = theirs.fileno()
            env = {**os.environ, **early}
            process = self._start(env, [requests], "serve", requests, self._modules, libraries)
        ours.setblocking(False)
        return process, ours

    def _start(
        self, env: Mapping[str, str], descriptors: Sequence[int], function: str, *args: object
    ) -> subprocess.Popen[bytes]:
        """`multiprocessing` will not do: it refuses to start anything from a nanny's worker."""
        call = json.dumps([list(map(str, sys.path)), function, [os.getpid(), *args]])
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", _PROGRAM, call],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=env,
            pass_fds=descriptors,
            # What is sent to the worker's group, such as a terminal's Ctrl-C, must not reach it.
            start_new_session=True,
        )
        self._started.append(process)
        return process


def check_system(address: str) -> None:
    if os.name != "posix":
        raise GangError(f'isolation="process" needs Linux or macOS, and {address} runs on Windows')
