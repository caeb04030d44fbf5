"""Helpers for tests of child processes."""

import psutil


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def hold_gil():
    """Stay in native code that never lets another thread, or a signal handler, run."""
    sum(range(10**15))
