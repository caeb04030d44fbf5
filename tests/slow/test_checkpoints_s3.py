"""Checkpoints on S3, through s3fs against moto's server, and those that PyTorch shards."""

import logging
import os
import tempfile

import fsspec
import numpy as np
import pytest
from clusters import python, until
from distributed import Event
from pages import fetch

from dask_gang import CheckpointError, Folder, submit_gang

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

SERVER = """
    import logging, sys
    from moto.server import ThreadedMotoServer
    logging.disable(logging.INFO)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    print(server.get_host_and_port()[1])
    sys.stdin.read()
"""
SECRET = "made-up-secret"


@pytest.fixture
def server():
    with python(SERVER) as process:
        process.options = {
            "endpoint_url": f"http://127.0.0.1:{int(process.stdout.readline())}",
            "key": "made-up-key",
            "secret": SECRET,
            "config_kwargs": {"retries": {"max_attempts": 0}},
        }
        process.fs = fsspec.filesystem("s3", use_listings_cache=False, **process.options)
        process.fs.mkdir("bucket")
        yield process


def train(rank, token, dies):
    step, shard = rank.checkpoint or (0, np.full(2**20, float(rank.index)))
    while step < 4:
        rank.barrier()
        if (step, rank.attempt, rank.index) == (2, 0, 1) and os.path.exists(dies):
            os._exit(1)
        step, shard = step + 1, shard + 10
        rank.report({"loss": abs(step - 2)}, checkpoint=(step, shard))
    return shard[0]


def test_a_job_resumes_from_s3(process_client, server, tmp_path, caplog):
    caplog.set_level(logging.INFO, "dask_gang")
    options = {"path": "s3://bucket/run", "storage_options": server.options, "metric": "loss"}
    job = submit_gang(train, SECRET, tmp_path, size=2, retries=1, **options)
    assert (job.result(), len(job.attempts)) == ([40, 41], 2)
    again = submit_gang(train, SECRET, tmp_path, size=2, **options)
    assert (again.result(), again.reports) == ([40, 41], job.reports)
    assert [shard[0] for _, shard in again.best_checkpoints] == [20, 21]
    assert len(server.fs.ls("bucket/run/checkpoints")) == 4
    stored = b"".join(server.fs.cat(server.fs.glob("bucket/run/**/*.json")).values())
    assert SECRET not in stored.decode() + caplog.text + fetch(process_client, "/gang.json")[1]


def two_steps(rank):
    if rank.checkpoint is None:
        rank.report({}, checkpoint="first")
        Event("go").wait()
    rank.report({}, checkpoint=rank.checkpoint + " and second")


def test_a_second_run_fences_the_first(client, server):
    options = {"size": 1, "path": "s3://bucket/run", "storage_options": server.options}
    first = submit_gang(two_steps, **options)
    until(lambda: first.checkpoint)
    second = submit_gang(two_steps, **options)
    second.result()
    Event("go").set()
    assert isinstance(first.exception(), CheckpointError)
    assert submit_gang(lambda rank: rank.checkpoint, resume=True, **options).result() == [
        "first and second"
    ]


def test_a_store_that_dies_or_lacks_the_bucket_is_named(client, server):
    options = {"size": 1, "storage_options": server.options}
    with pytest.raises(CheckpointError, match="s3://nowhere/run"):
        submit_gang(two_steps, path="s3://nowhere/run", **options)
    job = submit_gang(two_steps, path="s3://bucket/run", **options)
    until(lambda: job.checkpoint)
    server.kill()
    Event("go").set()
    with pytest.raises(CheckpointError, match="s3://bucket/run") as caught:
        job.result()
    assert SECRET not in str(caught.value)


def test_torch_reads_its_shards_at_another_size(client, tmp_path):
    def work(rank):
        import torch
        import torch.distributed.checkpoint as dcp
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        with rank.torch_group(), tempfile.TemporaryDirectory() as folder:
            values = torch.zeros(12) if rank.checkpoint else torch.arange(12.0)
            mesh = init_device_mesh("cpu", (rank.size,))
            state = {"w": distribute_tensor(values, mesh, [Shard(0)])}
            if rank.checkpoint:
                dcp.load(state, checkpoint_id=rank.checkpoint)
            else:
                dcp.save(state, checkpoint_id=folder)
                rank.report({}, checkpoint=Folder(folder))
            return state["w"].to_local().tolist()

    options = {"isolation": "process", "path": f"file://{tmp_path}"}
    submit_gang(work, size=3, **options).result()
    assert submit_gang(work, size=2, **options).result() == [[*range(6)], [*range(6, 12)]]
