"""The monitor: a child's parent. It runs no code of the user's, so it can always clean up.

The monitor writes two lines to the worker's control socket: the child's process id, and its return
code once the child and all its descendants are gone. It kills them all when the worker shuts that
socket down, or dies.
"""

from __future__ import annotations

import ctypes
import multiprocessing.connection
import os
import signal
import sys
import time
import traceback
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
#: For how many seconds Python's resource tracker may remove the shared memory of the dead.
_TRACKER_PATIENCE = 0.5


class Descriptors(NamedTuple):
    """The far ends of a worker's sockets and pipes for one child."""

    control: int
    messages: int
    parcels: int
    stdout: int
    stderr: int
    stacks: int


class Reaper:
    """Makes this process the parent of its descendants' orphans, and tells it of their ends."""

    def __init__(self) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        signal.set_wakeup_fd(self._wake)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def wait(self, descriptors: Collection[int]) -> bool:
        """Wait briefly, or until a process ends. Return whether a descriptor can be read."""
        # Unlike select(), this takes descriptors of any number.
        ready = multiprocessing.connection.wait([*descriptors, self._woken], 0.5)
        if self._woken in ready:
            os.read(self._woken, 4096)
        return any(descriptor in ready for descriptor in descriptors)

    def leave(self) -> None:
        """In a fork: restore the handling of SIGCHLD, and close the wake-up pipe."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(self._woken)
        os.close(self._wake)


def fork_child(worker: int, descriptors: Descriptors) -> None:
    """Fork a child and become its monitor. Only the child returns. ``worker`` is a pid."""
    try:
        reaper = Reaper()
        if (child := os.fork()) == 0:
            reaper.leave()
            return _become_child(descriptors)
        for descriptor in descriptors[1:]:
            os.close(descriptor)
        _monitor(worker, child, descriptors.control, reaper)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def is_alive(pid: int) -> bool:
    """Whether a process runs. Its socket cannot tell, since a fork may hold that open."""
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _become_child(descriptors: Descriptors) -> None:
    os.setsid()
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A starting child has nothing to clean up.
    os.dup2(descriptors.stdout, 1)
    os.dup2(descriptors.stderr, 2)
    for descriptor in (descriptors.control, descriptors.stdout, descriptors.stderr):
        os.close(descriptor)
    with suppress(OSError):  # When memory runs out, Linux is to kill the child and not its worker.
        Path("/proc/self/oom_score_adj").write_text("1000")


def _monitor(worker: int, child: int, control: int, reaper: Reaper) -> None:
    # A batch system signals all the processes of a job, and this one has to be the last to go.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    _tell(control, child)
    doomed = []
    while (returncode := reap().get(child)) is None:
        if reaper.wait([control]) or not is_alive(worker):
            doomed = psutil.Process().children(recursive=True)
            os.kill(child, signal.SIGKILL)
            returncode = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            break
    killed = kill_descendants(doomed) if doomed or _has_children() else set()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)  # Only Linux has given us the orphans.
    reap()
    remove_shared_memory({child, *killed})
    _tell(control, returncode)


def kill_descendants(
    known: Collection[psutil.Process] = (), spared: Collection[int] = ()
) -> set[int]:
    """Kill the ``known`` processes and all descendants of this one. Return the killed pids.

    The ``spared`` processes and their descendants are left alone.
    """

    def find() -> list[psutil.Process]:
        found = set(psutil.Process().children(recursive=True))
        for pid in spared:
            with suppress(psutil.NoSuchProcess):
                root = psutil.Process(pid)
                found -= {root, *root.children(recursive=True)}
        return [one for one in {*known, *found} if one.is_running() and is_alive(one.pid)]

    killed = set()
    patience = time.monotonic() + _TRACKER_PATIENCE
    while left := find():
        for process in left:
            with suppress(psutil.Error):
                is_tracker = "resource_tracker" in " ".join(process.cmdline())
                if not is_tracker or time.monotonic() > patience:
                    killed.add(process.pid)
                    process.kill()
        if time.monotonic() > patience + 5:
            break  # What is left belongs to another user, or hangs in the kernel.
        time.sleep(0.005)
    return killed


def remove_shared_memory(pids: Collection[int]) -> None:
    """Remove PyTorch's shared memory files of these processes, which a kill leaves behind."""
    for pid in pids:
        for file in Path("/dev/shm").glob(f"torch_{pid}_*"):
            file.unlink(missing_ok=True)


def reap() -> dict[int, int]:
    """The return codes of the processes that have ended since the last call."""
    codes = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def _has_children() -> bool:
    """Whether this process has children. psutil would read every process of the machine."""
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def _tell(control: int, number: int) -> None:
    with suppress(OSError):  # The worker has gone.
        os.write(control, b"%d\n" % number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
