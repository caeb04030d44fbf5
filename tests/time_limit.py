"""A pytest plugin that holds every test to its time limit, even one whose interpreter is frozen.

pytest-timeout fails a test from a signal handler, which native code that keeps the GIL never lets
run. So each of its timers is backed by faulthandler's, which needs no GIL: that prints the stack of
every thread and ends the process. xdist then reports the test as failed, and starts a new process.
"""

import faulthandler
import os
import sys

import pytest
from pytest_timeout import is_debugging

#: The seconds that pytest-timeout gets to fail the test first, which spares the process.
GRACE = 10
SETTINGS = pytest.StashKey()
STDERR = pytest.StashKey()


def pytest_configure(config):
    # While a test runs, pytest captures descriptor 2 in a file that an ended process never shows.
    config.stash[STDERR] = stderr = os.dup(sys.__stderr__.fileno())
    config.add_cleanup(lambda: os.close(stderr))


def pytest_timeout_set_timer(item, settings):
    item.stash[SETTINGS] = settings
    if not is_debugging():
        stderr = item.config.stash[STDERR]
        faulthandler.dump_traceback_later(settings.timeout + GRACE, exit=True, file=stderr)


def pytest_timeout_cancel_timer():
    faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(trylast=True)
def pytest_exception_interact(node):
    """A failure cancels the timers, in case a debugger starts. The teardown needs them again."""
    if settings := node.stash.get(SETTINGS, None):
        node.config.hook.pytest_timeout_set_timer(item=node, settings=settings)
