"""The plugins that guard this suite, each in a pytest session of its own."""

import os
import subprocess
import sys
import textwrap

import pytest
from clusters import PATIENCE, TESTS


@pytest.fixture
def session(tmp_path):
    def run(source, *options):
        (tmp_path / "test_it.py").write_text(textwrap.dedent(source))
        return subprocess.run(
            [sys.executable, "-m", "pytest", "-rA", *options],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(TESTS), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    return run


WATCHED = ["-p", "pytest_timeout", "-p", "time_limit", "--timeout", "0.3"]
FROZEN = """
    import ctypes, pytest, threading, time_limit

    time_limit.GRACE = 0.2

    def bystander():
        started.set()
        threading.Event().wait()

    started = threading.Event()
    threading.Thread(target=bystander, daemon=True).start()
    started.wait()

    def freeze():
        # A PyDLL keeps the GIL, and no signal wakes a thread that waits for a mutex.
        libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
        libc.pthread_mutex_init(mutex, None)
        libc.pthread_mutex_lock(mutex)
        libc.pthread_mutex_lock(mutex)

    @pytest.fixture
    def frozen_at_the_end():
        yield
        freeze()

    def test_call():
        freeze()

    def test_teardown_after_a_failure(frozen_at_the_end):
        raise ValueError

    def test_next():
        pass
"""


@pytest.mark.parametrize("test", ["test_call", "test_teardown_after_a_failure"])
def test_a_frozen_test_ends_with_the_stacks_of_all_threads(session, test):
    done = session(FROZEN, *WATCHED, "--tb=native", "-k", test)
    assert done.returncode == 1
    assert "in freeze" in done.stderr and "in bystander" in done.stderr


@pytest.mark.slow
def test_under_xdist_the_other_tests_go_on(session):
    chosen = "test_call or test_next"
    done = session(FROZEN, *WATCHED, "-p", "xdist.plugin", "-n", "1", "-k", chosen)
    assert "in freeze" in done.stderr
    assert "FAILED test_it.py::test_call" in done.stdout
    assert "PASSED test_it.py::test_next" in done.stdout


def test_a_test_that_only_waits_fails_and_spares_the_process(session):
    source = """
        import pytest, threading

        def test_waits():
            threading.Event().wait()

        @pytest.mark.timeout(60)
        def test_next():
            pass
    """
    done = session(source, *WATCHED)
    assert "FAILED test_it.py::test_waits" in done.stdout
    assert "PASSED test_it.py::test_next" in done.stdout


def test_a_leak_of_configuration_fails_whoever_leaks(session):
    source = """
        import dask, pytest

        @pytest.fixture(scope="module")
        def shared():
            dask.config.set({"left.by-module": 1})

        def test_leaks():
            dask.config.update_defaults({"library": {"option": 1}})
            dask.config.set(scheduler="dask.distributed")

        def test_next():
            assert dask.config.get("scheduler", None) is None
            assert dask.config.get("library.option") == 1
            dask.config.update_defaults({"other-library": {"option": 1}})

        def test_last(shared):
            pass
    """
    lines = session(source, "-p", "config_leaks", "-vv").stdout.splitlines()
    first, second = (line for line in lines if line.startswith(("ERROR", "FAILED")))
    assert "test_leaks" in first and first.endswith("with scheduler: dask.distributed")
    assert "test_last" in second and second.endswith("with left.by-module: 1")
