"""Trials whose workers store their checkpoints, and what is no trial's failure."""

import concurrent.futures
import errno
import os
import pickle
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import trainables
from cases import slow
from clusters import PATIENCE, start_cluster, until
from distributed import Client
from journals import kept, summary
from trainables import Walk, seeds, step_to, step_until, walk, walking

from dask_gang import CheckpointError, Folder, LeaseLostError
from dask_gang._channel.scheduler import PLUGIN_NAME
from dask_gang._storage import store
from dask_gang.trials import PBT, TrialRunner
from dask_gang.trials._storage.checkpoints import TrialFiles

lab = trainables.lab


@pytest.mark.parametrize("trainable", [Walk, walking])
@pytest.mark.parametrize("apart", [False, True])
def test_with_a_url_only_workers_have_the_bytes(
    client, lab, tmp_path, monkeypatch, trainable, apart
):
    def options():
        return {"policy": PBT(2, {"seed": (0, 99)}, 0.5, 0), "search": seeds(3)}

    plain = TrialRunner(trainable, metric="loss", max_steps=6, **options())
    plain.run()
    monkeypatch.delattr(TrialFiles, "write")
    monkeypatch.delattr(TrialFiles, "read")
    url = f"file://{tmp_path}/shared"
    where = {"path": tmp_path / "own", "checkpoint_path": url} if apart else {"path": url}
    with TrialRunner(trainable, metric="loss", max_steps=6, **where, **options()) as first:
        step_until(first, lambda: any(len(trial.results) == 3 for trial in first.trials))
    runner = TrialRunner.restore(where["path"], trainable, **options())
    runner.run()
    assert summary(runner) == summary(plain)
    assert pickle.loads(pickle.dumps(runner.best)).checkpoint[1:] == plain.best.checkpoint[1:]
    (folder,) = tmp_path.rglob("checkpoints")
    assert kept(folder.parent) == [(runner.best.id, 6)] and "shared" in folder.parts


def test_a_stopped_trial_leaves_no_file_and_no_experiment_takes_anothers(client, lab, tmp_path):
    options = {"metric": "loss", "max_steps": 3, "checkpoint_path": f"file://{tmp_path}/shared"}
    first = TrialRunner(walking, search=seeds(1), path=tmp_path / "first", **options)
    first.run()
    second = TrialRunner(walking, path=tmp_path / "second", keep_best=0, **options)
    trial, gate = second.add_trial({"seed": 1}), lab.gates["step", 1, 2]
    step_to(second, trial, gate, results=1)
    second.stop_trial(trial)
    gate.open()
    second.run()
    assert len(list(tmp_path.rglob("*.pickle"))) == 1 and first.best.checkpoint[1] == 3


def heedless(config, trial):
    """It serves as a rank's function too, and its checkpoint is too large for a message."""
    for step in range(int(trial.checkpoint[0]) if trial.checkpoint is not None else 0, 3):
        with suppress(Exception):
            trial.report({"loss": step}, np.full(2**18, step + 1.0), wait=False)


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_full_disk_ends_the_run_and_keeps_the_checkpoint(client, tmp_path, monkeypatch, scheme):
    def filling(path, write=store.writing_atomically):
        if "step-2" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path)

    runner = TrialRunner(heedless, metric="loss", search=[{}], path=f"{scheme}{tmp_path}")
    with monkeypatch.context() as patch:
        patch.setattr(store, "writing_atomically", filling)
        with pytest.raises(CheckpointError, match=r"trial-0-step-2.*No space left"):
            runner.run()
    (trial,) = runner.trials
    assert (trial.status, trial.failures, trial.checkpoint[0]) == ("SCHEDULED", 0, 1)
    runner.run()
    assert [result["loss"] for result in trial.results] == [0, 1, 2] and trial.checkpoint[0] == 3


@pytest.mark.parametrize("trainable", [Walk, walking])
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_damaged_checkpoint_is_named_and_fails_no_trial(client, lab, tmp_path, scheme, trainable):
    options = {"max_steps": 4, "checkpoint_every": 1, "path": f"{scheme}{tmp_path}"}
    with TrialRunner(trainable, metric="loss", search=seeds(1), **options) as runner:
        step_until(runner, lambda: runner.best and runner.best.checkpoint)
    (file,) = tmp_path.rglob("*step-1*.pickle")
    sound = file.read_bytes()
    file.write_bytes(sound[::-1])
    with pytest.raises(CheckpointError, match=f"{file.name} is damaged"):
        runner.run()
    file.write_bytes(sound)
    runner.run()
    assert summary(runner) == [("TERMINATED", {"seed": 0}, walk(0, 4), 0)]


@pytest.mark.parametrize(
    ("scheme", "fault"), [("", "damaged"), ("", "missing"), ("file://", "missing")]
)
def test_a_restore_gives_up_a_checkpoint_only_when_asked_to(client, lab, tmp_path, scheme, fault):
    path, options = f"{scheme}{tmp_path}", {"max_steps": 4, "checkpoint_every": 2}
    with TrialRunner(Walk, metric="loss", search=seeds(1), path=path, **options) as runner:
        step_until(runner, lambda: runner.best and runner.best.checkpoint)
    (file,) = tmp_path.rglob("*step-2*.pickle")
    file.unlink() if fault == "missing" else file.write_bytes(b"junk")
    runner = TrialRunner.restore(path, Walk)
    with pytest.raises(CheckpointError, match=f"{file.name} is {fault}") as raised:
        runner.run()
    assert "retry_errors=True" in raised.value.__notes__[0]
    assert summary(runner) == [("SCHEDULED", {"seed": 0}, walk(0, 2), 0)]
    with TrialRunner.restore(path, Walk, retry_errors=True) as runner:
        step_until(runner, lambda: len(runner.trials[0].results) == 1)
    runner = TrialRunner.restore(path, Walk)  # The journal now shows that it has started afresh.
    runner.run()
    assert summary(runner) == [("TERMINATED", {"seed": 0}, walk(0, 4), 0)]


def test_storage_that_is_out_of_reach_is_refused(client, lab, tmp_path):
    options = {"path": tmp_path / "own", "checkpoint_path": f"file://{tmp_path}/shared"}
    runner = TrialRunner(Walk, metric="loss", max_steps=1, search=seeds(1), **options)
    (tmp_path / "shared").rename(tmp_path / "moved")
    with pytest.raises(CheckpointError, match=r"worker .*not find.* file://"):
        runner.run()
    with pytest.raises(CheckpointError, match=r"restore\(\) does not find"):
        TrialRunner.restore(tmp_path / "own", Walk)
    runner = TrialRunner.restore(tmp_path / "own", Walk, checkpoint_path=f"file://{tmp_path}/moved")
    runner.run()
    assert runner.best.checkpoint[1] == 1 and not runner.best.failures


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"path": "s3://bucket/tune"}, "the URL as checkpoint_path"),
        ({"path": "own", "checkpoint_path": "nostore://bucket"}, "nostore"),
        ({"path": "own", "checkpoint_path": "elsewhere"}, "must be a URL"),
        ({"path": "own", "storage_options": {"key": "k"}}, "storage_options .*URL"),
        ({"checkpoint_path": "file://elsewhere"}, "needs a path"),
    ],
)
def test_a_bad_place_is_refused_and_makes_no_folder(tmp_path, monkeypatch, options, text):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=text):
        TrialRunner(Walk, metric="loss", **options)
    assert not os.listdir()


def test_a_wider_grid_under_pbt_runs_each_new_configuration_once(client, lab, tmp_path):
    def options(*values):
        return {
            "policy": PBT(1, {"seed": (50, 99)}, 0.5, 0),
            "search": [{"seed": n} for n in values],
        }

    first = TrialRunner(Walk, metric="loss", max_steps=2, path=tmp_path, **options(1, 3))
    first.run()
    assert any(trial.lineage for trial in first.trials)
    for _ in range(2):
        runner = TrialRunner.restore(tmp_path, Walk, **options(0, 1, 2, 3))
        runner.run()
        assert [t.results[0]["config"]["seed"] for t in runner.trials] == [1, 3, 0, 2]


def held_up(config, trial):
    for step in range(trial.checkpoint or 0, 3):
        while step == 2 and not os.path.exists(config["go"]):
            time.sleep(0.01)
        trial.report({"loss": step, "start": trial.checkpoint}, step + 1)


@pytest.mark.parametrize("end", [slow("restart"), "unregister", "close", "close all"])
def test_the_end_of_the_cluster_is_no_failure(client, tmp_path, end):
    search = [{"go": str(tmp_path / "go")}] * 2
    with (
        start_cluster(2, processes=end == "restart") as cluster,
        Client(cluster, set_as_default=False) as own,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        runner = TrialRunner(
            held_up, metric="loss", search=search, path=tmp_path / "run", client=own
        )
        running = pool.submit(runner.run)
        until(lambda: [trial.checkpoint for trial in runner.trials] == [2, 2])
        if end == "restart":
            own.restart()
        elif end == "unregister":
            own.unregister_scheduler_plugin(PLUGIN_NAME)
        elif end == "close all":
            cluster.close()
        else:
            cluster.sync(cluster.scheduler.close)
        error = running.exception(PATIENCE)
        (tmp_path / "go").touch()
        assert isinstance(error, LeaseLostError)
        assert [(t.status, t.failures) for t in runner.trials] == [("SCHEDULED", 0)] * 2
        assert kept(tmp_path / "run") == [(0, 2), (1, 2)]
        if end.startswith("close"):
            runner = TrialRunner.restore(tmp_path / "run", held_up, client=client)
        runner.run()
        assert [[r["start"] for r in t.results] for t in runner.trials] == [[None, 1, 2]] * 2


def test_a_trial_that_a_lost_worker_has_ended_keeps_its_checkpoint(client, tmp_path):
    """To a client that has only the address, a cluster that closes looks the same."""
    search, path = [{"go": str(tmp_path / "go")}], tmp_path / "run"
    with (
        start_cluster(1) as cluster,
        Client(cluster.scheduler_address, set_as_default=False) as own,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        runner = TrialRunner(held_up, metric="loss", search=search, path=path, client=own)
        running = pool.submit(runner.run)
        until(lambda: [trial.checkpoint for trial in runner.trials] == [2])
        cluster.sync(cluster.workers[0].close)
        running.result(PATIENCE)
        (tmp_path / "go").touch()
    TrialRunner.restore(path, held_up, client=client).run()
    assert runner.trials[0].status == "ERROR" and kept(path) == [(0, 2)]
    runner = TrialRunner.restore(path, held_up, retry_errors=True, client=client)
    assert runner.trials[0].checkpoint == 2
    runner.run()
    assert [result["start"] for result in runner.trials[0].results] == [None, 1, 2]


def in_folders(config, trial):
    copy = trial.checkpoint
    step = int((copy / "step").read_text()) + 1 if copy else 1
    copies = len(list(Path(copy).parent.glob("dask-gang-*/step"))) if copy else 0
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "step").write_text(str(step))
        trial.report({"loss": step, "copies": copies}, Folder(folder))


def test_a_resumed_folder_goes_when_its_trial_has_left_the_worker(client):
    options = {"max_steps": 5, "policy": PBT(1, {}), "max_concurrent": 1}
    runner = TrialRunner(in_folders, metric="loss", search=[{}, {}], **options)
    runner.run()
    results = runner.trials[0].results
    assert [(r["loss"], r["copies"]) for r in results] == [(1, 0), (2, 1), (3, 1), (4, 1), (5, 1)]
