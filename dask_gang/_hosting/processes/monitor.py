"""The parent of one child. It runs none of the user's code, so it can always clean up after it.

It writes two lines to the worker: the child's process id, and its return code once the child and
all that it has started are gone. It kills them when the worker shuts that socket down, or dies.
"""

from __future__ import annotations

import ctypes
import os
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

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


def run(worker: int, descriptors: Descriptors, main: Callable[[Descriptors], None]) -> NoReturn:
    """Become the monitor of a child that calls ``main``. ``worker`` is a process id."""
    try:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans come to us, even from another session.
        child = os.fork()
        if child == 0:
            _become_child(descriptors)
            main(descriptors)
        else:
            for descriptor in descriptors[1:]:
                os.close(descriptor)
            _monitor(worker, child, descriptors.control)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def is_alive(pid: int) -> bool:
    """The end of a socket does not always tell, because a fork of the worker may hold it open."""
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _become_child(descriptors: Descriptors) -> None:
    os.setsid()
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(descriptors.stdout, 1)
    os.dup2(descriptors.stderr, 2)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    for descriptor in (descriptors.control, descriptors.stdout, descriptors.stderr):
        os.close(descriptor)
    with suppress(OSError):  # When memory runs out, Linux is to kill the child and not its worker.
        Path("/proc/self/oom_score_adj").write_text("1000")


def _monitor(worker: int, child: int, control: int) -> None:
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    # A batch system signals all the processes of a job, and this one has to be the last to go.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    _tell(control, child)
    doomed = []
    while (returncode := _reap().get(child)) is None:
        ready = select.select([control, woken], [], [], 0.5)[0]
        if woken in ready:
            os.read(woken, 4096)
        if control in ready or not is_alive(worker):
            doomed = psutil.Process().children(recursive=True)
            os.kill(child, signal.SIGKILL)
            returncode = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            break
    _kill_descendants(child, doomed)
    _tell(control, returncode)


def _kill_descendants(child: int, known: list[psutil.Process]) -> None:
    """Kill what the child has left, in its process group or not, and remove its shared memory."""
    killed = {child}
    patience = time.monotonic() + _TRACKER_PATIENCE
    while left := [p for p in {*known, *psutil.Process().children(True)} if _runs(p)]:
        for process in left:
            with suppress(psutil.Error):
                is_tracker = "resource_tracker" in " ".join(process.cmdline())
                if not is_tracker or time.monotonic() > patience:
                    killed.add(process.pid)
                    process.kill()
        if time.monotonic() > patience + 5:
            break  # What is left belongs to another user, or hangs in the kernel.
        time.sleep(0.005)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)  # Only Linux has given us the orphans.
    _reap()
    for pid in killed:
        for file in Path("/dev/shm").glob(f"torch_{pid}_*"):
            file.unlink(missing_ok=True)


def _runs(process: psutil.Process) -> bool:
    return process.is_running() and is_alive(process.pid)


def _reap() -> dict[int, int]:
    """The return codes of the processes that have ended since the last call."""
    codes = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def _tell(control: int, number: int) -> None:
    with suppress(OSError):  # The worker has gone.
        os.write(control, b"%d\n" % number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
