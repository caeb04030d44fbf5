"""A client and a worker of another minor version of Python. They need ``OTHER_PYTHON``.

That is the path of such an interpreter, with dask-gang and this version of distributed installed.
"""

import os
import subprocess
import sys

import pytest
from clusters import TESTS, addresses, until

from dask_gang import GangError, GangPlugin, submit_gang, task

OTHER = os.environ.get("OTHER_PYTHON")
pytestmark = pytest.mark.skipif(not OTHER, reason="OTHER_PYTHON is not set")
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(TESTS.parent)}
OWN = "{}.{}".format(*sys.version_info)

CLIENT = """
import sys
from distributed import Client
import dask_gang as dg
from dask_gang.trials import TrialRunner

def function(*args):
    return sum(n for n in range(3))

class Actor:
    def step(self):
        return {"loss": function()}

def run(**options):
    with dg.reserve(1, **options) as gang:
        gang.run(function)

def pool(**options):
    with dg.Pool(Actor, size=1, **options) as pool:
        pool.submit("step").result()

def trial():
    runner = TrialRunner(lambda config, trial: None, metric="loss")
    runner.add_trial({})
    runner.run()

early = dg.task(function)
with Client(sys.argv[1]) as client:
    for call in (
        lambda: client.submit(early).result(),
        lambda: client.map(dg.task(function), range(2))[0].result(),
        lambda: dg.spawn(function).result(),
        run,
        lambda: run(isolation="process"),
        lambda: dg.submit_gang(function, size=1, retries=1),
        lambda: dg.submit_gang(function, size=1, detach=True),
        lambda: dg.submit_driver(print, function),
        pool,
        lambda: pool(isolation="process"),
        trial,
    ):
        try:
            call()
        except dg.GangError as error:
            print(repr(str(error)))
    dg.submit_gang(["true"], size=1).result()
    assert dg.submit_driver(abs, client.scatter(-1)).result() == 1
    assert dg.submit_gang(bool, size=1).result() == [True]
"""


@pytest.fixture
def version():
    source = "import sys; print('{}.{}'.format(*sys.version_info))"
    return subprocess.check_output([OTHER, "-c", source], text=True).strip()


def test_each_call_with_bytecode_is_refused(process_client, version):
    before, address = addresses(process_client), process_client.scheduler.address
    errors = subprocess.check_output([OTHER, "-c", CLIENT, address], env=ENVIRONMENT, text=True)
    refusal = f"code from Python {version} cannot run on Python {OWN}"
    assert [refusal in line for line in errors.splitlines()] == [True] * 11, errors
    assert addresses(process_client) == before
    command = [OTHER, "-m", "dask", "gang", "check", address]
    done = subprocess.run(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True)
    (fault,) = [line for line in done.stdout.splitlines() if not line.startswith("ok")]
    assert done.returncode == 1 and f"{version} on this client; {OWN} on the scheduler" in fault


def test_a_worker_of_another_python_lives(client, version):
    before, address = addresses(client), client.scheduler.address
    options = "--host 127.0.0.1 --no-nanny --no-dashboard --name other"
    command = [OTHER, "-m", "dask", "worker", address, *options.split()]
    with subprocess.Popen(command, env=ENVIRONMENT) as worker:
        try:
            until(lambda: addresses(client) != before)
            for _ in ("before the plugin", "with it"):
                with pytest.raises(ImportError, match=f"Python {version} and the scheduler {OWN}"):
                    client.submit(task(lambda: 1), workers="other", pure=False).result()
                client.register_plugin(GangPlugin())
            with pytest.raises(GangError, match=f"Python {OWN} cannot run on Python {version}"):
                submit_gang(lambda rank: 1, workers=["other"]).result()
            assert worker.poll() is None
        finally:
            worker.kill()
