"""A client that has told Dask to take no pickles from the cluster."""

import pytest
from distributed import Client

from dask_gang import (
    GangError,
    MultiLock,
    Pool,
    get_job,
    jobs,
    reserve,
    status,
    submit_driver,
    submit_gang,
)
from dask_gang.trials import TrialRunner

REFUSAL = r"deserializers=\['dask', 'msgpack'\]"


@pytest.fixture
def strict(client):
    formats = {"serializers": ["dask", "pickle"], "deserializers": ["dask", "msgpack"]}
    with Client(client.scheduler.address, **formats) as strict:
        yield strict


def test_calls_that_would_bring_pickles_are_refused_before_anything_runs(strict, tmp_path):
    def touch(*args):
        (tmp_path / "ran").touch()

    with MultiLock("a"), reserve(1) as gang:
        assert len(status().holders) == 2
        for call in (
            lambda: gang.run(touch),
            lambda: gang.launch(["touch", tmp_path / "ran"]),
            lambda: submit_gang(touch, size=1, path=tmp_path / "run"),
            lambda: submit_gang(touch, size=1, detach=True),
            lambda: submit_driver(touch),
            lambda: Pool(touch),
            lambda: TrialRunner(touch, metric="a", search=[{}]).run(),
        ):
            with pytest.raises(GangError, match=REFUSAL):
                call()
    assert not list(tmp_path.iterdir())
    assert not jobs()


def test_of_a_detached_job_only_the_record_and_the_log_are_to_be_had(client, strict):
    def train(rank):
        print("hello")
        rank.report({"a": 1}, checkpoint=1)

    (own := submit_gang(train, size=1, detach=True, client=client)).result()
    job = get_job(own.id, client=strict)
    assert job.state == "done"
    assert "hello" in job.logs()
    for read in (job.result, job.exception, lambda: job.reports, lambda: job.checkpoint):
        with pytest.raises(GangError, match=REFUSAL):
            read()


def test_a_client_that_takes_only_pickles_works(client):
    with Client(client.scheduler.address, serializers=["pickle"]), reserve(1) as gang:
        assert gang.run(lambda rank: rank.index) == [0]
