"""Trials whose checkpoints are on S3, through s3fs against moto's server."""

import pickle

import pytest
import test_checkpoints_s3
import trainables
from journals import files
from test_checkpoints_s3 import SECRET
from trainables import seeds, step_until, walk, walking

from dask_gang import CheckpointError
from dask_gang.trials import TrialRunner

server, lab = test_checkpoints_s3.server, trainables.lab


def test_trials_resume_from_s3_and_store_no_credentials(client, lab, server, tmp_path, caplog):
    options = {"search": seeds(2), "storage_options": server.options}
    new = {"metric": "loss", "max_steps": 4, "path": tmp_path, **options}
    with pytest.raises(CheckpointError, match="s3://nowhere/tune"):
        TrialRunner(walking, checkpoint_path="s3://nowhere/tune", **new)
    with TrialRunner(walking, checkpoint_path="s3://bucket/tune", **new) as first:
        step_until(first, lambda: first.best and len(first.best.results) == 2)
    runner = TrialRunner.restore(tmp_path, walking, **options)
    runner.run()
    assert [trial.results for trial in runner.trials] == [walk(0, 4), walk(1, 4)]
    assert runner.best.checkpoint[1] == 4 and lab.count("step", first.best.id, 1) == 1
    assert len(server.fs.glob("bucket/tune/*/checkpoints/*")) == 1
    (journal,) = files(tmp_path).values()
    shown = (caplog.text + repr(runner) + repr(runner.best)).encode()
    assert b"made-up" not in journal + pickle.dumps(runner.trials) + shown

    runner = TrialRunner.restore(tmp_path, walking, max_steps=5, **options)
    server.kill()
    with pytest.raises(CheckpointError, match="s3://bucket/tune") as caught:
        runner.run()
    assert SECRET not in str(caught.value) and not any(t.failures for t in runner.trials)
