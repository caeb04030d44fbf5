"""The notebooks, and Ctrl-C, in a real kernel."""

import os

import pytest
from clusters import TESTS, until
from processes import is_gone

from dask_gang import reserve, status

NOTEBOOKS = sorted((TESTS.parent / "notebooks").glob("*.ipynb"))


@pytest.fixture(autouse=True)
def kernel_environment(monkeypatch, tmp_path):
    """The kernel is this Python with this checkout, whatever the user's own set-up."""
    pytest.importorskip("ipykernel")
    monkeypatch.setenv("PYTHONPATH", str(TESTS.parent), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)


def pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return sum(any(kind.startswith("image/") for kind in o.get("data", ())) for o in outputs)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path):
    """Each notebook has assertions of its own."""
    for module in ("matplotlib", "sklearn", "xgboost"):
        pytest.importorskip(module)
    notebook = pytest.importorskip("nbformat").read(path, as_version=4)
    stored = pictures(notebook)
    pytest.importorskip("nbclient").execute(notebook, cwd=str(tmp_path), timeout=240)
    assert pictures(notebook) == stored > 0


def test_interrupting_reserve_and_reserving_again(client):
    from jupyter_client.manager import start_new_kernel

    def reply():
        """A slow start leaves answers to the question whether the kernel is ready."""
        while (message := kernel.get_shell_msg(timeout=90))["msg_type"] != "execute_reply":
            pass
        return message["content"]

    def run(code):
        kernel.execute(code)
        assert (content := reply())["status"] == "ok", content

    manager, kernel = start_new_kernel()
    try:
        run(
            "import dask_gang, distributed\n"
            f"client = distributed.Client({client.scheduler.address!r})\n"
            "gang = dask_gang.reserve(4, name='cell')"
        )
        with reserve(1, name="in the way"):
            for code in ("with gang: pass", "gang.acquire()"):
                kernel.execute(code, stop_on_error=False)
                until(lambda: status().waiters)
                manager.interrupt_kernel()
                assert reply()["ename"] == "KeyboardInterrupt"
                until(lambda: not status().waiters)
            kernel.execute("gang.acquire()")
            until(lambda: status().waiters)
        assert reply()["status"] == "ok"
        run("assert gang.run(lambda rank: rank.index) == [0, 1, 2, 3]")
        assert [holder.name for holder in status().holders] == ["cell"]

        # An interruption inside the block gives the workers back.
        run("gang.release()")
        kernel.execute(
            "import time\n"
            "with dask_gang.reserve(4):\n"
            "    client.set_metadata('inside', True)\n"
            "    while True: time.sleep(0.01)"
        )
        until(lambda: client.get_metadata("inside", False))
        manager.interrupt_kernel()
        assert reply()["ename"] == "KeyboardInterrupt"
        until(lambda: not status().holders)
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


def test_ranks_print_to_their_cell_and_an_interruption_kills_them(client):
    from jupyter_client.manager import start_new_kernel

    manager, kernel = start_new_kernel()
    try:
        kernel.execute(
            "import dask_gang, distributed, os\n"
            f"client = distributed.Client({client.scheduler.address!r})\n"
            "gang = dask_gang.reserve(2, isolation='process').acquire()"
        )
        cell = kernel.execute("gang.run(lambda rank: print(os.getpid()) or sum(range(10**15)))")
        printed = ""
        while printed.count("\n") < 2:
            message = kernel.get_iopub_msg(timeout=90)
            if message["msg_type"] == "stream" and message["content"]["name"] == "stdout":
                assert message["parent_header"]["msg_id"] == cell
                printed += message["content"]["text"]
        marks, pids = zip(
            *sorted(line.rsplit(" ", 1) for line in printed.splitlines()), strict=True
        )
        assert marks == ("[rank 0]", "[rank 1]")
        manager.interrupt_kernel()
        until(lambda: all(is_gone(int(pid)) for pid in pids))
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
