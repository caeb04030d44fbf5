"""What the shielding of tasks, and the reasons for their waits, assume of Dask."""

import sys

from clusters import addresses, until
from distributed import Event
from distributed.protocol.serialize import ToPickle

from dask_gang._dask import steering


def test_a_handshake_tells_the_version_of_python(client):
    to_worker = client.cluster.scheduler.stream_comms[addresses(client)[0]]
    for stream in (to_worker, client.scheduler_comm):
        assert tuple(stream.comm.remote_info["python"]) == sys.version_info[:3]


def test_a_task_is_pickled_by_itself_in_its_message(client):
    scheduler, messages = client.cluster.scheduler, []
    original = scheduler._task_to_msg
    scheduler._task_to_msg = lambda *args: messages.append(original(*args)) or messages[-1]
    client.submit(abs, -1).result()
    assert isinstance(messages[0]["run_spec"], ToPickle)


def test_a_heartbeat_tells_of_tasks_that_lack_a_thread(client):
    address = addresses(client)[0]
    worker = client.cluster.scheduler.workers[address]
    assert steering.holding_threads(worker) is None
    futures = client.map(lambda n: Event("go").wait(), range(2), workers=[address])
    assert len(until(lambda: steering.holding_threads(worker))) == 1
    Event("go").set()
    client.gather(futures)
