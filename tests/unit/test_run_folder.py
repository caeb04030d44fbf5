"""The folder of a run, and the pure parts of reports."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest
from clusters import TESTS, python

from dask_gang import CheckpointError
from dask_gang._gangs.scheduler.pace import Lateness, Sign, TransferTimes, stalled_ranks
from dask_gang._reports import transfer, view
from dask_gang._reports.progress import Progress

SAMPLE = TESTS / "samples/run-v1"


@pytest.fixture
def path(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "run")


def stored(path):
    progress = Progress(path=path)
    progress.close()
    return progress.checkpoint, [report["step"] for report in progress.reports]


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*.*")}


def commit_one_more(path):
    progress = Progress(path=path)
    try:
        progress.begin()
        progress.add([{"step": 4}])
        progress.commit(0, pickle.dumps("newer"), 5)
    finally:
        progress.close()


OLD, NEW = ({"step": 4, "weights": [0.5, 0.25]}, [0, 1, 2, 3]), ("newer", [0, 1, 2, 3, 4])


def test_version_1_opens_unchanged_and_can_be_continued(path):
    before = contents(path)
    assert stored(path) == OLD
    assert contents(path) == before
    commit_one_more(path)
    assert stored(path) == NEW


@pytest.mark.parametrize("step", range(1, 6))
def test_a_crash_at_any_point_leaves_one_whole_commit(path, tmp_path, monkeypatch, step):
    calls, sync = [], os.fsync

    def copy_at_step(descriptor):
        calls.append(descriptor)
        if len(calls) == step:
            shutil.copytree(path, tmp_path / "crashed")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", copy_at_step)
    commit_one_more(path)
    assert stored(tmp_path / "crashed") == (NEW if step == 5 else OLD)
    commit_one_more(tmp_path / "crashed")
    assert stored(tmp_path / "crashed") == NEW
    assert len(list((tmp_path / "crashed/checkpoints").iterdir())) == 1


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("run.json", lambda data: data[:20], "run.json is damaged"),
        ("run.json", lambda data: json.dumps({**json.loads(data), "version": 9}).encode(), "newer"),
        ("run.json", lambda data: data.replace(b'"attempt-', b'"../attempt-'), "not the journal"),
        ("run.json", None, "no run.json"),
        ("reports.pickle", lambda data: data[:-1], "reports.pickle is damaged"),
        ("checkpoints/*", lambda data: data + b".", "is damaged"),
        ("checkpoints/*", None, "is missing"),
    ],
)
def test_a_damaged_folder_is_refused_and_left_alone(path, file, change, message):
    (file,) = path.glob(file)
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    before = contents(path)
    for _ in range(2):  # The first refusal has to give up the lock.
        with pytest.raises(CheckpointError, match=message):
            Progress(path=path)
    assert contents(path) == before


def test_the_lock_is_across_processes_and_ends_with_its_holder(path):
    holder = """
        import sys
        from dask_gang._reports.progress import Progress
        progress = Progress(path=sys.argv[1])
        print("held")
        input()
    """
    with python(holder, str(path)) as process:
        assert process.stdout.readline() == "held\n"
        with pytest.raises(CheckpointError, match="another run is using"):
            Progress(path=path)
    assert stored(path) == OLD


def test_the_pieces_of_a_large_checkpoint_are_views_and_join_to_one_pickle():
    large = np.arange(90_000).reshape(300, 300)
    value = [large.T, np.arange(300_000)[::3], bytearray(2**19), list(range(100_000))]
    views = [piece.data for piece in transfer.dump(value).pieces]
    assert any(np.shares_memory(np.frombuffer(view, "u1"), large) for view in views)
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
