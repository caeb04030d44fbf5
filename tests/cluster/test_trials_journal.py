"""The journal and the checkpoints: crashes, damage, rivals and values."""

import datetime
import enum
import errno
import gc
import io
import os
import random
import shutil
import signal
import types
from collections import OrderedDict

import journals
import numpy as np
import pytest
import trainables
from clusters import other_client, python, until
from distributed import Client
from journals import ends_of_records, files, kept, summary
from trainables import Scripted, Walk, is_free, notices, seeds, step_to, step_until, walk, walking

from dask_gang import GangError, status
from dask_gang._storage import store
from dask_gang.trials import ASHA, PBT, SuccessiveHalving, TrialRunner
from dask_gang.trials._storage import checkpoints, journal

sample, sample_2 = journals.sample, journals.sample_2
lab = trainables.lab


@pytest.fixture
def client(shared_client):
    return shared_client


def test_the_version_1_sample_opens_whole_and_continues(client, lab, sample):
    runner = TrialRunner.restore(sample, Walk, search=seeds(9))
    done, failed, paused, running, stopped, pending = runner.trials
    states = ["TERMINATED", "ERROR", "PAUSED", "SCHEDULED", "TERMINATED", "PENDING"]
    assert [trial.status for trial in runner.trials] == states
    assert [t.results for t in runner.trials] == [
        walk(n, k) for n, k in enumerate([6, 1, 3, 3, 0, 0])
    ]
    assert (type(failed.error), str(failed.error), failed.failures) == (ValueError, "diverged", 2)
    values = done.config["values"]
    assert values.pop("array").tolist() == [[1.5, 2], [3, 4]]
    assert type(values["scalar"]) is np.float32
    assert values == {
        "scalar": 0.25,
        "tuple": (1, "é"),
        "set": {1},
        "frozenset": frozenset({2}),
        "integer": -(2**80),
        "complex": 1 + 2j,
        "bytes": b"\x00\xff",
        "pickled": datetime.date(2020, 1, 2),
    }
    values.clear()
    runner.start_trial(paused)
    runner.run()
    assert [t.results for t in (paused, running, pending)] == [walk(n, 6) for n in (2, 3, 5)]
    assert (lab.count("step", 2), lab.count("step", 3), stopped.results) == (3, 4, [])
    assert len(runner.trials) == 6 and kept(sample) == [(3, 6)]
    migrated = TrialRunner.restore(sample, Walk)
    assert summary(migrated)[1:] == summary(runner)[1:]
    assert migrated.best.checkpoint[1:] == (6, runner.best.score)


def test_the_version_2_sample_opens_whole_and_continues(client, lab, sample_2):
    runner = TrialRunner.restore(sample_2, walking)
    returned, failed, heir, infeasible, cut = runner.trials
    states = ["TERMINATED", "ERROR", "TERMINATED", "TERMINATED", "TERMINATED"]
    assert [t.status for t in runner.trials] == states and runner.finished
    assert [len(t.results) for t in runner.trials] == [3, 0, 4, 4, 3]
    assert (returned.results[-1]["loss"], str(failed.error)) == (walk(0, 3)[-1]["loss"], "diverged")
    assert heir.lineage == ((2, 3, heir.config),) and heir.results[-1]["config"] == heir.config
    assert runner.best is heir and "infeasible" in runner._repr_html_()
    assert (heir.checkpoint[1], cut.checkpoint[1], infeasible.checkpoint) == (4, 3, None)
    runner.close()
    runner = TrialRunner.restore(sample_2, walking, time_budget="1h", retry_errors=True)
    runner.run()
    assert [len(t.results) for t in runner.trials] == [3, 4, 4, 4, 4]
    assert (lab.count("step", 1), lab.count("step")) == (4, 5)


def test_the_version_3_sample_opens_whole_and_continues(client, lab, tmp_path):
    sample = shutil.copytree(journals.SAMPLE.with_name("trials-v3"), tmp_path / "sample")
    # Its checkpoints were at s3://bucket/tuning, and have been copied here.
    options = {"search": seeds(3), "checkpoint_path": f"file://{sample}/tuning"}
    runner = TrialRunner.restore(sample, walking, **options)
    assert [(t.status, t.checkpoint[1]) for t in runner.trials] == [
        ("TERMINATED", 4),
        ("SCHEDULED", 2),
    ]
    runner.run()
    assert [trial.results for trial in runner.trials] == [walk(n, 4) for n in range(3)]
    assert [lab.count("step", n) for n in range(3)] == [0, 2, 4]


def test_a_second_runner_is_refused(client, lab, tmp_path):
    first = TrialRunner(Walk, metric="loss", max_steps=1, path=tmp_path)
    first.add_trial({"seed": 0})
    with pytest.raises(GangError, match="another runner is using"):
        TrialRunner.restore(tmp_path, Walk)
    first.run()
    source = """
        import sys, trainables, dask_gang.trials
        runner = dask_gang.trials.TrialRunner.restore(sys.argv[1], trainables.Walk)
        runner.add_trial({"seed": 1})
        print("holding")
        input()
    """
    with python(source, str(tmp_path)) as rival:
        assert rival.stdout.readline() == "holding\n"
        with pytest.raises(GangError, match="another runner is using"):
            TrialRunner.restore(tmp_path, Walk)
    before = files(tmp_path)
    for call in (first.run, lambda: first.add_trial({"seed": 2})):
        with pytest.raises(GangError, match="out of date"):
            call()
    assert files(tmp_path) == before and len(first.trials) == 1
    assert [t.config for t in TrialRunner.restore(tmp_path, Walk).trials] == seeds(2)


def test_a_dropped_runner_lets_go_of_the_journal(client, lab, tmp_path):
    runner = TrialRunner(Walk, metric="loss", search=seeds(1), path=tmp_path)
    step_until(runner, lambda: runner.best)  # noqa: F821
    del runner
    until(lambda: (gc.collect(), is_free(client))[1])
    assert TrialRunner.restore(tmp_path, Walk).trials[0].status == "SCHEDULED"


class Colour(enum.IntEnum):
    RED = 1


def test_values_come_back_equal(client, tmp_path):
    values = [
        *(np.float32(0.1), np.float64(0.1), np.int8(-3), np.uint64(2**64 - 1), np.bool_(True)),
        *(np.complex64(1j), np.str_(""), np.datetime64("2020-01-02"), np.timedelta64(3, "ms")),
        *(np.arange(6.0).reshape(2, 3).T, np.array(5), np.empty((0, 2)), np.array([1], ">i4")),
        *(np.array(["a", "bc"]), np.array([None, 1]), np.zeros(2, [("a", "f4"), ("b", "i2")])),
        *((1, [2, (3,)]), {(1, 2): {3}, 4: None}, 2**200, 1j, "\ud800", b"\xff", float("inf")),
        *(Colour.RED, OrderedDict(a=1), datetime.timedelta(1), np.mean, range(3)),
    ]
    config = {"results": [{"loss": np.float32(1), "done": np.True_, "values": values}]}
    TrialRunner(Scripted, metric="loss", search=[config], path=tmp_path).run()
    best = TrialRunner.restore(tmp_path, Scripted).best
    for result in (best.config["results"][0], best.results[0]):
        for value, original in zip(result["values"], values, strict=True):
            assert type(value) is type(original)
            if isinstance(original, np.ndarray):
                assert np.array_equal(value, original) and value.flags.writeable
            else:
                assert value == original
    for value, original in zip(best.config["results"][0]["values"], values, strict=True):
        assert getattr(value, "dtype", None) == getattr(original, "dtype", None)


def test_retry_errors_gives_up_a_damaged_checkpoint(client, lab, sample, caplog):
    next((sample / "checkpoints").glob("trial-3-*")).write_bytes(b"junk")
    leftover = sample / "checkpoints" / "trial-9-step-1-0123abcd.pickle.partial"
    mine = sample / "checkpoints" / "trial-notes.txt"
    leftover.touch()
    mine.touch()
    runner = TrialRunner.restore(sample, Walk, retry_errors=True)
    assert "Trial 3 restarts at step 1" in notices(caplog)[0]
    runner.run()
    assert runner.trials[3].results == walk(3, 6)
    assert mine.exists() and not leftover.exists()


def test_a_pause_is_kept_without_another_step(client, lab, tmp_path):
    gate = lab.gates["step", 0, 3]
    with TrialRunner(Walk, metric="loss", max_steps=5, path=tmp_path) as first:
        trial = first.add_trial({"seed": 0})
        step_to(first, trial, gate, results=2)
        first.pause_trial(trial)
        gate.open()
    runner = TrialRunner.restore(tmp_path, Walk)
    runner.run()
    assert summary(runner) == summary(first) == [("PAUSED", {"seed": 0}, walk(0, 3), 0)]
    runner.start_trial(runner.trials[0])
    runner.run()
    assert (runner.trials[0].results, lab.count("step")) == (walk(0, 5), 5)


@pytest.mark.parametrize("full", ["journal", "checkpoint"])
def test_a_full_disk_ends_the_run_and_no_trial(client, lab, tmp_path, monkeypatch, full):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    class Filling(io.FileIO):
        def write(self, data):
            return no_space() if len(data) < 30 else super().write(data[:-9])

    runner = TrialRunner(Walk, metric="loss", max_steps=4, checkpoint_every=2, path=tmp_path)
    runner.add_trial({"seed": 0})
    runner.close()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        if full == "journal":
            patch.setattr(journal, "io", types.SimpleNamespace(FileIO=Filling))
        else:
            patch.setattr(store, "writing_atomically", no_space)
        runner.run()
    runner.run()
    expected = [("TERMINATED", {"seed": 0}, walk(0, 4), 0)]
    assert summary(runner) == summary(TrialRunner.restore(tmp_path, Walk)) == expected


@pytest.mark.parametrize("kind", [list, iter])
def test_a_full_disk_loses_no_configuration(client, lab, tmp_path, monkeypatch, kind):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    runner = TrialRunner(Walk, metric="loss", max_steps=1, search=kind(seeds(3)), path=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(journal.Journal, "append", no_space)
        for _ in range(2):
            with pytest.raises(OSError, match="No space"):
                runner.run()
    runner.run()
    assert [trial.config for trial in runner.trials] == seeds(3)


def test_a_restore_without_the_search_says_what_is_left_out(client, lab, tmp_path, caplog):
    options = {"max_steps": 1, "max_resource_requests": 1, "path": tmp_path}
    with TrialRunner(Walk, metric="loss", search=seeds(9), **options) as first:
        first.step()
    runner = TrialRunner.restore(tmp_path, Walk)
    assert not notices(caplog)
    runner.run()
    assert ["Pass search=" in text for text in notices(caplog)] == [True]
    runner = TrialRunner.restore(tmp_path, Walk, search=seeds(9))
    runner.run()
    assert [trial.config for trial in runner.trials] == seeds(9)
    TrialRunner.restore(tmp_path, Walk).run()
    assert len(notices(caplog)) == 1


def test_a_client_that_closes_between_steps_lets_go_of_the_journal(client, lab, tmp_path):
    with Client(client.scheduler.address, set_as_default=False) as other:
        runner = TrialRunner(Walk, metric="loss", max_steps=2, path=tmp_path, client=other)
        trial = runner.add_trial({"seed": 0})
        runner.start_trial(trial)
        until(
            lambda: runner._engine._executor.inbox
        )  # No call is under way, to fail with the client.
    assert (trial.status, trial.failures) == ("SCHEDULED", 0)
    restored = TrialRunner.restore(tmp_path, Walk)
    restored.run()
    assert restored.best.results == walk(0, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy",
    [
        lambda: SuccessiveHalving(1, 2),
        lambda: ASHA(1, 2),
        lambda: PBT(2, {"seed": (0, 99)}, 0.5, 0),
    ],
)
def test_a_crash_after_any_record_changes_no_outcome(client, lab, tmp_path, monkeypatch, policy):
    whole = tmp_path / "whole"
    options = {"max_steps": 4, "checkpoint_every": 2, "workers_per_trial": 4}
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.TrialFiles, "discard", lambda *_: None)
        first = TrialRunner(
            Walk, metric="loss", policy=policy(), search=seeds(4), path=whole, **options
        )
        first.run()
    data = (whole / "journal.msgpack").read_bytes()
    for end in ends_of_records(data)[1:]:
        path = shutil.copytree(whole, tmp_path / str(end))
        (path / "journal.msgpack").write_bytes(data[:end])
        runner = TrialRunner.restore(path, Walk, policy=policy(), search=seeds(4))
        runner.run()
        assert summary(runner) == summary(first), end
        assert runner.best.checkpoint[1:] == first.best.checkpoint[1:], end
        assert [t.lineage for t in runner.trials] == [t.lineage for t in first.trials], end
        assert summary(TrialRunner.restore(path, Walk)) == summary(first), end


def test_a_crash_right_after_a_result_does_not_skip_its_pause(client, lab, tmp_path):
    options = {"policy": SuccessiveHalving(reduction_factor=2), "search": seeds(1)}
    with TrialRunner(walking, metric="loss", max_steps=2, path=tmp_path, **options) as runner:
        step_until(runner, lambda: runner.trials and runner.trials[0].results)
    data = (tmp_path / "journal.msgpack").read_bytes()
    end = min(end for end in ends_of_records(data) if b"verdict" in data[:end])
    (tmp_path / "journal.msgpack").write_bytes(data[:end])
    with TrialRunner.restore(tmp_path, walking, **options) as runner:
        assert runner.trials[0].status == "PAUSED"
        runner.run()
    assert runner.best.results == walk(0, 2)


TUNE = """
    import os, trainables
    from dask_gang.trials import TrialRunner
    path, search = {path!r}, trainables.seeds(60)
    if os.path.exists(path):
        runner = TrialRunner.restore(path, trainables.Walk, search=search)
    else:
        runner = TrialRunner(
            trainables.Walk, metric="loss", max_steps=10, checkpoint_every=3, search=search,
            path=path,
        )
    try:
        runner.run()
    except KeyboardInterrupt:
        TrialRunner.restore(path, trainables.Walk).close()
        print("interrupted")
        input()
"""


def owners():
    now = status()
    return " ".join(entry.owner for entry in (*now.holders, *now.waiters))


@pytest.mark.slow
def test_kill_and_ctrl_c_at_random_moments(client, lab, tmp_path):
    path = tmp_path / "run"
    ended = {}
    gate = lab.gates["step", 59, 10]  # So that it cannot finish first.
    for signal_number in [signal.SIGKILL, signal.SIGINT] * 2:
        with other_client(client, TUNE.format(path=str(path))) as process:
            until(lambda: f"pid {process.pid}" in owners())  # It is inside `run`.
            target = lab.count("step") + random.randint(1, 90)
            until(lambda n=target: lab.count("step") >= n or gate.reached.is_set())
            os.kill(process.pid, signal_number)
            if signal_number == signal.SIGINT:
                assert process.stdout.readline() == "interrupted\n"
                until(lambda: is_free(client) or gate.reached.is_set())
        with TrialRunner.restore(path, Walk) as runner:
            now = {t.id: lab.count("step", t.id) for t in runner.trials if t.status == "TERMINATED"}
        assert ended.items() <= now.items()
        ended = now
    gate.open()
    runner = TrialRunner.restore(path, Walk, search=seeds(60))
    runner.run()
    assert summary(runner) == [("TERMINATED", {"seed": n}, walk(n, 10), 0) for n in range(60)]
    assert lab.count("step") <= 600 + 4 * 4 * 4  # Interruptions, workers, steps since a checkpoint.
    assert kept(path) == [(runner.best.id, 10)]


class Tangled(Walk):
    def step(self):
        result = super().step()
        if self.config["seed"] == 0:
            result["itself"] = result
        return result


def test_a_result_that_cannot_be_kept_fails_only_its_trial(client, lab, tmp_path):
    runner = TrialRunner(Tangled, metric="loss", max_steps=1, search=seeds(2), path=tmp_path)
    runner.run()
    assert [(t.status, len(t.results)) for t in runner.trials] == [("ERROR", 0), ("TERMINATED", 1)]
    assert "the journal cannot keep this" in str(runner.trials[0].error)


@pytest.mark.parametrize("change", ["equal copy", "older copy", "overwritten", "deleted"])
def test_a_journal_that_is_replaced_loses_nothing_silently(client, lab, tmp_path, change):
    folder, copy = tmp_path / "run", tmp_path / "copy"
    path = folder / "journal.msgpack"
    options = {"max_steps": 9, "checkpoint_every": 2, "path": folder}
    runner = TrialRunner(Walk, metric="loss", search=seeds(1), **options)
    step_until(runner, lambda: runner.best)
    shutil.copy(path, copy)
    if change == "equal copy":
        os.replace(copy, path)
        runner.run()
        assert TrialRunner.restore(folder, Walk).best.results == walk(0, 9)
        return
    step_until(runner, lambda: len(runner.best.results) == 3)
    older = copy.read_bytes()
    if change == "deleted":
        shutil.rmtree(folder)
    else:
        (os.replace if change == "older copy" else shutil.copy)(copy, path)
    for _ in range(2):
        with pytest.raises(GangError, match=r"journal .*journal\.msgpack"):
            runner.run()
    assert runner.best.results == walk(0, 3)
    assert not folder.exists() if change == "deleted" else path.read_bytes() == older
