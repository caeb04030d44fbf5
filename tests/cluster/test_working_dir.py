"""A job brings its own code."""

import os
import sys
from pathlib import Path

import pytest
from clusters import until

from dask_gang import Pool, _archive, reserve, submit_gang
from dask_gang.trials import TrialRunner


def project(folder, version):
    (folder / "myproj").mkdir(parents=True, exist_ok=True)
    (folder / "myproj" / "__init__.py").write_text(f"VERSION = {version!r}\n")
    return folder


def version(*args):
    import myproj

    return myproj.VERSION


@pytest.mark.slow
def test_each_job_runs_the_code_of_its_call_beside_an_installed_version(
    client, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(project(tmp_path / "installed", "installed"))
    with reserve(4):
        one = submit_gang(version, size=2, working_dir=project(tmp_path / "own", 1), detach=True)
    two = submit_gang(version, size=2, working_dir=project(tmp_path / "own", 2))
    project(tmp_path / "own", 3)
    assert (one.result(), two.result()) == ([1, 1], [2, 2])


@pytest.mark.slow
def test_it_travels_once_and_the_ranks_of_a_host_share_a_copy_of_their_own(
    client, tmp_path, monkeypatch
):
    def write_and_read(rank):
        assert sys.path[0] == os.getcwd() and not Path("out.txt").exists()
        rank.barrier()
        rank.index or Path("out.txt").write_text("model")
        rank.barrier()
        return os.getcwd(), Path("out.txt").read_text()

    reads, read = [], _archive.Archive.read
    monkeypatch.setattr(
        _archive.Archive, "read", lambda *args: reads.append(args[1]) or read(*args)
    )
    project(tmp_path, os.urandom(8))
    runs = [submit_gang(write_and_read, size=2, working_dir=tmp_path) for _ in range(2)]
    ((first, _),), ((second, _),) = (set(job.result()) for job in runs)
    assert first != second and reads.count(0) == 1
    # What the job has written stays, and its log says where.
    until(lambda: os.listdir(first) == ["out.txt"] and first in runs[0].logs())
    for folder in (first, second):
        until(lambda: os.listdir(folder) == ["out.txt"])  # noqa: B023
        os.remove(f"{folder}/out.txt"), os.rmdir(folder)


@pytest.mark.slow
def test_programs_gangs_pools_and_trials_take_it(client, tmp_path):
    class Actor:
        get = version

    code = project(tmp_path / "code", 4)
    (code / "tools").mkdir()
    (code / "tools" / "show.py").write_text("import myproj\nprint('has', myproj.VERSION)\n")
    job = submit_gang(["python", "tools/show.py"], size=1, working_dir=code)
    assert job.result() == [None] and "has 4" in job.logs()
    with reserve(1, working_dir=code) as gang:
        assert gang.run(version) == [4]
        (folder,) = gang.run(lambda rank: os.getcwd())
        gang.launch(["python", "show.py"], cwd="tools")
        with Pool(Actor) as inherits:
            assert inherits.map("get", [0]) == [4]
    until(lambda: not os.path.exists(folder))
    with Pool(Actor, size=1, working_dir=code) as pool:
        assert pool.map("get", [0]) == [4]

    def trial(config):
        return {"loss": version()}

    with TrialRunner(trial, metric="loss", working_dir=code, path=tmp_path / "trials") as runner:
        runner.add_trial({})
        project(code, 5)
        runner.run()
    with TrialRunner.restore(tmp_path / "trials", trial) as runner:
        runner.add_trial({})
        runner.run()
    assert [one.results[-1]["loss"] for one in runner.trials] == [4, 5]


def test_a_missing_module_points_to_it(client):
    def missing(rank):
        import no_such_module  # noqa: F401

    assert "working_dir" in submit_gang(missing, size=1).exception().__notes__[0]
    with pytest.raises(ValueError, match="working_dir needs"):
        reserve(1, working_dir=Path(__file__).parent, isolation="thread")


def test_a_snapshot_that_the_scheduler_cannot_store_is_named(client, tmp_path, monkeypatch):
    def full(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("dask_gang._jobs.disk.Disk.write", full)
    error = submit_gang(print, size=1, working_dir=tmp_path).exception()
    assert "working_dir could not be copied" in str(error) and "No space left" in str(error)
