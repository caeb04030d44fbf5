"""Installs a wheel, and the committed tree through git, each into a clean environment, and runs
the demo from there against separately started ``dask scheduler`` and ``dask worker`` processes.
"""

import json
import os
import subprocess
import tempfile
import time
import venv
import zipfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
LOCAL = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
BARE = """
import importlib.util, pathlib, sys
import dask_gang, dask_gang.trials, distributed
assert importlib.util.find_spec("numpy") is None
assert pathlib.Path(dask_gang.__file__).with_name("py.typed").exists()
with distributed.Client(sys.argv[1]), dask_gang.MultiLock("a"), dask_gang.reserve(2) as gang:
    assert gang.run(lambda rank: rank.allreduce(1)) == [2, 2]
    assert "<table" in dask_gang.status()._repr_html_()
"""


def run(folder, program, *arguments, succeeds=True):
    done = subprocess.run(
        [folder / "bin" / program, *arguments],
        cwd=folder,
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
        check=False,
    )
    assert (done.returncode == 0) is succeeds, done.stdout
    return done.stdout


@contextmanager
def cluster(folder):
    with ExitStack() as stack:

        def start(*arguments):
            command = [folder / "bin" / "dask", *arguments, *LOCAL]
            process = subprocess.Popen(
                command, cwd=folder, env=ENVIRONMENT, stderr=subprocess.DEVNULL
            )
            stack.callback(process.wait, 60)
            stack.callback(process.terminate)

        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "scheduler.json")
        start("scheduler", "--port", "0", "--scheduler-file", file, "--preload", "dask_gang")
        deadline = time.monotonic() + 120
        while not (file.exists() and file.read_text().endswith("}")):
            assert time.monotonic() < deadline, "the scheduler did not start"
            time.sleep(0.1)
        address = json.loads(file.read_text())["address"]
        for name in ("w0", "w1"):
            start("worker", address, "--nthreads", "1", "--name", name)
        wait = "import distributed, sys; distributed.Client(sys.argv[1]).wait_for_workers(2, 120)"
        run(folder, "python", "-c", wait, address)
        yield address


def demo(folder):
    with cluster(folder) as address:
        output = run(folder, "dask", "gang", "demo", "--address", address)
    print(output)
    assert output.count("is done") == 5


def check_complete(wheel, source):
    """A template whose suffix ``package_data`` does not list would be left out silently."""
    tracked = subprocess.check_output(["git", "ls-files", "dask_gang"], cwd=source, text=True)
    with zipfile.ZipFile(wheel) as archive:
        missing = set(tracked.splitlines()) - set(archive.namelist())
    assert not missing, f"the wheel lacks {sorted(missing)}"


def main():
    with tempfile.TemporaryDirectory() as scratch:
        from_wheel, from_git, source = (Path(scratch, name) for name in ("wheel", "git", "source"))
        for folder in (from_wheel, from_git):
            venv.create(folder, with_pip=True)

        subprocess.run(["git", "clone", "--quiet", ROOT, source], check=True)
        run(from_wheel, "pip", "wheel", "--no-deps", "--wheel-dir", scratch, source)
        (wheel,) = Path(scratch).glob("*.whl")
        check_complete(wheel, source)
        run(from_wheel, "pip", "install", wheel)
        with cluster(from_wheel) as address:
            run(from_wheel, "python", "-c", BARE, address)
        assert "[demo]" in run(from_wheel, "dask", "gang", "demo", succeeds=False)
        run(from_wheel, "pip", "install", f"{wheel}[demo]")
        demo(from_wheel)

        run(from_git, "pip", "install", f"git+file://{source}")
        run(from_git, "pip", "install", "dask-gang[demo]")  # Adds the extra to what is installed.
        demo(from_git)
    print("The wheel and the git install both run the demo.")


if __name__ == "__main__":
    main()
