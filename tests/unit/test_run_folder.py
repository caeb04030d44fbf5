"""The folder of a run, and the pure parts of reports."""

import json
import os
import pickle
import re
import shutil

import numpy as np
import pytest
from clusters import TESTS, python

from dask_gang import CheckpointError
from dask_gang._gangs.scheduler.pace import Lateness, Sign, TransferTimes, stalled_ranks
from dask_gang._reports import transfer, view
from dask_gang._reports.progress import Progress, Ranking
from dask_gang._storage.runs import Saved
from dask_gang._storage.store import Blob, CheckpointStore


@pytest.fixture(params=["run-v1", "run-v2"])
def path(request, tmp_path):
    return shutil.copytree(TESTS / "samples" / request.param, tmp_path / "run")


def opened(path, **options):
    progress = Progress(store=CheckpointStore(path), **options)
    progress.open({}, lambda contents: None)
    return progress


def stored(path):
    progress = opened(path)
    progress.close()
    return progress.load(), [report["step"] for report in progress.reports]


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*.*")}


def commit(progress, value, **metrics):
    progress.add([{"step": len(progress.reports), **metrics}])
    data = pickle.dumps(value)
    step = Saved(len(progress.reports), 1, {0: Blob("", len(data), 0, data)})
    progress.commit(progress.attempt, step)


def commit_one_more(path):
    progress = opened(path)
    try:
        progress.begin()
        del progress.reports[4:]
        commit(progress, "newer")
    finally:
        progress.close()


OLD, NEW = ({"step": 4, "weights": [0.5, 0.25]}, [0, 1, 2, 3]), ("newer", [0, 1, 2, 3, 4])


def test_each_version_opens_unchanged_and_can_be_continued(path):
    before = contents(path)
    assert stored(path) == stored(f"file://{path}") == OLD
    assert contents(path) == before
    commit_one_more(path)
    assert stored(path) == NEW
    assert json.loads((path / "run.json").read_text())["version"] == 2


def test_a_crash_at_any_point_leaves_one_whole_commit(path, tmp_path, monkeypatch):
    crashes = []

    def copying_before(original):
        def call(*args):
            crashes.append(shutil.copytree(path, tmp_path / f"crashed-{len(crashes)}"))
            return original(*args)

        return call

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "remove"):
            patch.setattr(os, name, copying_before(getattr(os, name)))
        commit_one_more(path)
    states = list(map(stored, crashes))
    assert OLD in states and states == [OLD] * states.count(OLD) + [NEW] * states.count(NEW)
    for crashed in crashes:
        commit_one_more(crashed)
        assert stored(crashed) == NEW
        (manifest,) = crashed.glob("commits/*")
        named = re.findall(r'"file":"(.*?)"', manifest.read_text())
        assert set(contents(crashed)) == {manifest, *(crashed / n for n in ["run.json", *named])}


def test_a_store_that_fails_at_any_point_leaves_one_whole_commit(path, tmp_path, monkeypatch):
    write = CheckpointStore.write
    for writes in range(3):
        for arrives in (False, True):
            copy, left = shutil.copytree(path, tmp_path / f"{writes}-{arrives}"), [None] * writes

            def failing(*args, left=left, arrives=arrives):
                blob = write(*args) if left or arrives else None
                if not left:
                    raise CheckpointError("the store went away")
                return left.pop() or blob

            with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="went away"):
                patch.setattr(CheckpointStore, "write", failing)
                commit_one_more(copy)
            assert stored(copy) in (OLD, NEW)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("run.json", lambda data: data[:20], "run.json is damaged"),
        ("run.json", lambda data: json.dumps({**json.loads(data), "version": 9}).encode(), "newer"),
        ("*.json", lambda data: re.sub(rb'"file": ?"', b'"file":"../', data), "not .* of a run"),
        ("*.json", None, "no run.json|manifest .* is missing"),
        ("reports*", lambda data: data[:-1], "reports.*pickle is damaged"),
        ("checkpoints/*", lambda data: data + b".", "is damaged"),
        ("checkpoints/*", None, "is missing"),
    ],
)
def test_a_damaged_folder_is_refused_and_left_alone(path, file, change, message):
    in_version_2 = {"*.json": "commits/*", "reports*": "reports/*"}.get(file, file)
    file = max(path.glob(in_version_2 if (path / "commits").exists() else file))
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    before = contents(path)
    for _ in range(2):  # The first refusal has to give up the lock.
        with pytest.raises(CheckpointError, match=message):
            opened(path)
    assert contents(path) == before


def test_the_lock_ends_with_its_holder_although_a_forked_child_lives(path):
    holder = """
        import os, sys
        from dask_gang._storage.files import FolderLock
        from pathlib import Path
        lock = FolderLock(Path(sys.argv[1]))
        if os.fork() == 0:
            print("held")
        sys.stdin.read()
    """
    with python(holder, str(path)) as process:
        assert process.stdout.readline() == "held\n"
        with pytest.raises(CheckpointError, match="another run is using"):
            opened(path)
        process.kill()
        process.wait()
        assert stored(path) == OLD


def test_without_locks_a_later_run_fences_the_earlier(path, monkeypatch):
    monkeypatch.setattr("dask_gang._storage.runs.RunFolder._take_lock", lambda self: None)
    earlier, later = opened(path), opened(path)
    earlier.begin(), later.begin()
    with pytest.raises(CheckpointError, match="another run has taken"):
        commit(earlier, "too late")
    commit(later, "newer")
    with pytest.raises(CheckpointError, match="another run has taken"):
        commit(earlier, "far too late")
    earlier.close(), later.close()
    assert stored(path) == NEW


def test_the_best_are_kept_beside_the_latest_also_by_a_run_without_a_metric(tmp_path):
    progress = opened(tmp_path, ranking=Ranking("val/score", "max", 2))
    progress.begin()
    for score in [1, 7, float("nan"), 7, 9, 2, 3] + [0] * 60:
        commit(progress, len(progress.reports), val={"score": score})
    progress.close()
    assert (progress.load(best=True), progress.load()) == (4, 66)
    assert len(list(tmp_path.glob("checkpoints/*"))) == 3
    assert len(list(tmp_path.glob("reports/*"))) <= 7
    progress = opened(tmp_path)
    progress.begin()
    commit(progress, "last")
    progress.close()
    assert stored(tmp_path) == ("last", list(range(68)))
    assert opened(tmp_path, ranking=Ranking("val/score", "min", 1)).load(best=True) == 1


@pytest.mark.parametrize(
    ("path", "options", "error", "text"),
    [
        ("nostore://ada:hunter2@host/run?token=hunter2", None, ValueError, "nostore"),
        ("nostore://ada:a/hunter2@host/run", None, ValueError, "nostore://host/run"),
        ("gcs://bucket/run", {"token": "hunter2"}, CheckpointError, "gcsfs"),
        ("memory://run", None, ValueError, "Leave path out"),
        ("run", {"key": "hunter2"}, ValueError, "storage_options .*URL"),
        ("", None, ValueError, "path must be"),
    ],
)
def test_a_store_that_cannot_be_used_is_named_without_its_credentials(path, options, error, text):
    with pytest.raises(error, match=text) as caught:
        CheckpointStore(path, options)
    assert "hunter2" not in str(caught.value)


def test_a_file_system_that_repeats_the_password_of_a_url(monkeypatch):
    def refuse(url):
        raise PermissionError("hunter2 is the wrong password")

    monkeypatch.setattr("fsspec.core.url_to_fs", refuse)
    with pytest.raises(CheckpointError, match=r"\*\*\* is the wrong password"):
        CheckpointStore("nostore://ada:hunter2@host/run")


def test_the_pieces_of_a_large_checkpoint_are_views_and_join_to_one_pickle():
    large = np.arange(90_000).reshape(300, 300)
    value = [large.T, np.arange(300_000)[::3], bytearray(2**19), list(range(100_000))]
    views = transfer.dump(value)
    assert any(np.shares_memory(np.frombuffer(view, "u1"), large) for view in views)
    copies = transfer.dump(value, snapshot=True)
    assert not any(np.shares_memory(np.frombuffer(view, "u1"), large) for view in copies)
    np.testing.assert_equal(pickle.loads(b"".join(views)), value)


def test_the_view_takes_any_metrics():
    progress = Progress()
    odd = [float("nan"), float("inf"), 10**5000, None, "<script>", [1], True, -1e308, 1e308]
    progress.add([{"loss": value, 3: value, "epoch": n} for n, value in enumerate(odd * 500)])
    report = view.build("Gang runs", progress, 24)
    assert [curve.label for curve in report.curves] == ["loss", "3"]
    assert "<script>" not in report.html()
    assert report.text().startswith("Gang runs, 4500 reports\n")


def test_the_stalled_rank_is_the_one_that_has_come_least_far():
    assert stalled_ranks({0: Sign(9, 5, 1), 1: Sign(9, 5, 1)}, 10) == []
    assert stalled_ranks({0: Sign(11, 6, 3), 1: Sign(9.9, 5, 0)}, 10) == [1]
    assert stalled_ranks({0: Sign(11, 0, 4), 1: Sign(11, 0, 3)}, 10) == [1]
    assert stalled_ranks({0: Sign(1, 0, 4), 1: Sign(11, 0, 9)}, 10) == [1]


def test_silence_is_excused_for_the_longest_transfer_in_it():
    transfers = TransferTimes()
    for heard, start, end in [(0, 1, 2), (0, 3, 5), (5, 6, 8)]:
        transfers.add(0, heard, start, end)
    assert [transfers.longest(since) for since in (0, 2, 4, 7, 9)] == [4, 3, 2, 1, 0]
    transfers.forget(6)
    assert transfers.longest(0) == 2


def test_lateness_needs_a_habit_and_is_forgotten():
    lateness = Lateness()
    for n in range(50):
        lateness.add(n % 3, 0.05)
    assert lateness.late() is None
    for _ in range(50):
        lateness.add(1, 0.05)
    assert lateness.late().rank == 1
    for _ in range(50):
        lateness.add(1, 0.001)
    assert lateness.late() is None
