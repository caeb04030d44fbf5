"""What the tests of locks and gangs share."""

import os
import signal

from clusters import until
from distributed import get_worker

from dask_gang import status


def queue_up(threads, work):
    """Start ``work`` in a thread, and return its future once it waits."""
    before = len(status().waiters)
    future = threads.submit(work)
    until(lambda: len(status().waiters) > before)
    return future


def is_empty():
    now = status()
    return not now.holders and not now.waiters


def where(*args):
    return get_worker().address


def kill(client, address):
    """kill -9 a worker process of the test's own cluster."""
    os.kill(client.cluster.scheduler.workers[address].pid, signal.SIGKILL)
