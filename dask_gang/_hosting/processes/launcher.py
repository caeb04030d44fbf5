"""Starts a worker's children from templates. Only on Linux do templates preload modules."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from collections.abc import Collection, Sequence

from dask_gang._errors import GangError
from dask_gang._hosting.processes import shares, template
from dask_gang._hosting.processes.environment import Environment
from dask_gang._hosting.processes.monitor import Descriptors
from dask_gang._runtime import settings

_MOST_TEMPLATES = 4


class _Template:
    def __init__(self, env: Environment, modules: Sequence[str]) -> None:
        """Start a template. `multiprocessing` would refuse to, in a nanny's daemonic worker."""
        self.imported: set[str] = set()
        self.requests, theirs = socket.socketpair()
        self.requests.setblocking(False)
        path = list(dict.fromkeys([*env.path, *map(str, sys.path)]))
        with theirs:
            self.process = subprocess.Popen(
                template.command(path, "serve", os.getpid(), theirs.fileno(), modules),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env={name: text for name, text in env.variables.items() if name != shares.DEVICES},
                pass_fds=[theirs.fileno()],
                # A signal to the worker's process group, such as Ctrl-C, must not reach the
                # template.
                start_new_session=True,
            )

    def preload(self, modules: Collection[str]) -> None:
        packages = settings.PROCESSES_PRELOAD.get()
        for index, name in enumerate(template.VETTED):
            if name in modules and name not in self.imported and name.split(".")[0] in packages:
                self.imported.add(name)
                self.requests.send(bytes([index]))

    def retire(self) -> None:
        """Let the template serve the requests that it has, and end after its last child."""
        self.requests.close()


class Launcher:
    def __init__(self, modules: Sequence[str]) -> None:
        """``modules`` are those of the services that a child has."""
        self._modules = [template.CHILD, *modules]
        #: The templates by `Environment.key`, the most recently used one last.
        self._templates: dict[object, _Template] = {}
        self._started: list[_Template] = []

    def launch(self, env: Environment, descriptors: Descriptors) -> None:
        """Have a child started, without waiting for it."""
        source = self._template_for(env) if _may_fork() else self._start(env, [])
        socket.send_fds(source.requests, [b"+"], descriptors)
        if not _may_fork():
            source.retire()

    def warm_up(self, env: Environment, modules: Collection[str]) -> None:
        """Have the template for this environment started, and those of ``modules`` imported."""
        if _may_fork():
            self._template_for(env).preload(modules)

    def preload(self, env: Environment, modules: Collection[str]) -> None:
        """Like `warm_up`, but only if there is such a template."""
        if env.key in self._templates:
            self._templates[env.key].preload(modules)

    def reap(self) -> None:
        self._started = [one for one in self._started if one.process.poll() is None]

    def close(self) -> None:
        self._templates.clear()
        while self._started:
            source = self._started.pop()
            source.retire()
            source.process.kill()
            source.process.wait()

    def _template_for(self, env: Environment) -> _Template:
        known = self._templates.pop(env.key, None)
        if known is not None and known.process.poll() is not None:
            known.retire()
            known = None
        self._templates[env.key] = known or self._start(env, self._modules)
        if len(self._templates) > _MOST_TEMPLATES:
            self._templates.pop(next(iter(self._templates))).retire()
        return self._templates[env.key]

    def _start(self, env: Environment, modules: Sequence[str]) -> _Template:
        self.reap()
        self._started.append(_Template(env, modules))
        return self._started[-1]


def _may_fork() -> bool:
    return sys.platform == "linux" and settings.PROCESSES_FORK.get()


def check_system(address: str) -> None:
    if os.name != "posix":
        raise GangError(f'isolation="process" needs Linux or macOS, and {address} runs on Windows')
