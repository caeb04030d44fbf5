"""Reading and writing the journal and the checkpoints, without running a trial."""

import asyncio
import errno
import pickle
import sys
import types

import journals
import msgpack
import pytest
import trainables
from journals import ends_of_records, files, summary
from trainables import Walk, walk

from dask_gang import GangError, JournalError, trials
from dask_gang._storage import store
from dask_gang.trials import TrialRunner
from dask_gang.trials._storage import checkpoints, journal

sample = journals.sample


def telling_offsets(data):
    """Each byte of the header and the last record, those around each record's end, and a few."""
    ends = ends_of_records(data)
    offsets = {*range(ends[0]), *range(ends[-2], len(data)), *range(0, len(data), 61)}
    return sorted(offsets | {end + shift for end in ends[:-1] for shift in (-1, 0, 1)})


def test_any_msgpack_reader_can_read_it(sample):
    with open(sample / "journal.msgpack", "rb") as file:
        header, first, *_ = msgpack.Unpacker(file)
    assert header == {"format": "dask-gang-trials", "version": 1}
    assert first[3]["settings"]["metric"] == "loss"


def test_the_first_write_to_version_1_changes_only_its_header(sample, monkeypatch):
    path = sample / "journal.msgpack"
    before = path.read_bytes()
    with TrialRunner.restore(sample, Walk) as runner:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr("os.replace", lambda *_: 1 / 0)
            runner.add_trial({"seed": 6})
        assert path.read_bytes() == before
        runner.add_trial({"seed": 6})
    assert path.read_bytes().startswith(before.replace(b"version\x01", b"version\x03", 1))
    assert summary(TrialRunner.restore(sample, Walk))[1:] == summary(runner)[1:]


def test_a_cut_at_any_byte_keeps_the_whole_records(sample):
    path = sample / "journal.msgpack"
    data = path.read_bytes()
    ends = ends_of_records(data)
    for cut in (at for at in telling_offsets(data) if at >= ends[1]):
        path.write_bytes(data[:cut])
        with TrialRunner.restore(sample, Walk) as runner:
            state = [(t.status, t.results) for t in runner.trials]
        if cut in ends:
            expected = state
        assert state == expected and path.stat().st_size == cut


@pytest.mark.parametrize("tail", [journal.frame({"type": "status", "trial": 5})[:-1], bytes(99)])
def test_writing_goes_on_after_a_torn_record(sample, tail):
    with open(sample / "journal.msgpack", "ab") as file:
        file.write(tail)
    with TrialRunner.restore(sample, Walk) as runner:
        runner.add_trial({"seed": 6})
    assert TrialRunner.restore(sample, Walk).trials[6].config == {"seed": 6}


def test_damage_to_any_byte_is_refused(sample):
    path = sample / "journal.msgpack"
    data = path.read_bytes()
    for at in telling_offsets(data):
        damaged = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
        if damaged[: ends_of_records(data)[0]].endswith(b"version\x03"):
            continue  # The records of version 1 are valid in that one.
        path.write_bytes(damaged)
        with pytest.raises(GangError, match=r"is damaged at byte|from a newer dask-gang"):
            TrialRunner.restore(sample, Walk)
        assert path.read_bytes() == damaged


@pytest.mark.parametrize(
    "record",
    [
        {"type": "novel", "trial": 0},
        {"type": "result", "trial": 5, "step": 1, "result": {}, "verdict": "novel"},
        {"type": "status", "trial": 77, "status": "PAUSED", "held": True},
        {"type": "result", "trial": 5, "step": 2, "result": {}, "verdict": "continue"},
        {"type": "checkpoint", "trial": 3, "step": 1, "file": "../journal.msgpack", "checksum": 0},
    ],
)
def test_a_record_that_makes_no_sense_is_refused(sample, record):
    with open(sample / "journal.msgpack", "ab") as file:
        file.write(journal.frame(record))
    with pytest.raises(GangError, match="makes no sense"):
        TrialRunner.restore(sample, Walk)


def test_newer_existing_and_absent_experiments_are_refused(sample, tmp_path):
    path = sample / "journal.msgpack"
    path.write_bytes(path.read_bytes().replace(b"version\x01", b"version\x04", 1))
    before = files(sample)
    with pytest.raises(GangError, match=r"version 4.* newer"):
        TrialRunner.restore(sample, Walk)
    with pytest.raises(FileExistsError, match=r"TrialRunner\.restore"):
        TrialRunner(Walk, metric="loss", path=sample)
    with pytest.raises(FileExistsError, match="is a file"):
        TrialRunner(Walk, metric="loss", path=path)
    with pytest.raises(FileNotFoundError, match="holds no experiment"):
        TrialRunner.restore(tmp_path / "absent", Walk)
    assert files(sample) == before and not (tmp_path / "absent").exists()


def test_a_refusal_is_a_journal_error_whose_old_pickles_load(tmp_path):
    with pytest.raises(JournalError):
        TrialRunner.restore(tmp_path, Walk)
    released = b"cdask_gang.trials._storage.journal\nJournalError\n(Vdamaged\ntR."
    assert type(pickle.loads(released)) is JournalError is trials.JournalError


def test_keys_and_text_of_any_kind_come_back(tmp_path):
    config = {1: "a", (2, 3): {None: b"b"}, "\udc80": "\udc81"}
    with TrialRunner(Walk, metric="loss", path=tmp_path) as runner:
        runner.add_trial(config, resources={"\udc82": 1})
    assert TrialRunner.restore(tmp_path, Walk).trials[0].config == config


def test_a_value_whose_module_is_gone_costs_only_its_trial(tmp_path, monkeypatch, caplog):
    module = types.ModuleType("layers")
    module.Dense = type("Dense", (), {"__module__": "layers"})
    with monkeypatch.context() as patch, TrialRunner(Walk, metric="loss", path=tmp_path) as runner:
        patch.setitem(sys.modules, "layers", module)
        runner.add_trial({"layer": (module.Dense(),), "seed": 0})
        runner.add_trial({"seed": 1})
    with TrialRunner.restore(tmp_path, Walk) as runner:
        broken, sound = runner.trials
        runner.add_trial({"seed": 2})
    assert (broken.status, broken.config["seed"], sound.status) == ("ERROR", 0, "PENDING")
    assert "layers.Dense that cannot be unpickled here (ModuleNotFound" in str(broken.error)
    assert "the configuration of trial 0" in trainables.notices(caplog)[0]
    monkeypatch.setitem(sys.modules, "layers", module)
    assert [t.status for t in TrialRunner.restore(tmp_path, Walk).trials] == ["PENDING"] * 3


def nested(kind, depth):
    value = 1
    for _ in range(depth):
        value = {"k": value} if kind is dict else kind([value])
    return value


@pytest.mark.parametrize("kind", [list, tuple, dict, frozenset])
def test_nesting_reads_back_up_to_the_limit_and_is_refused_beyond(tmp_path, kind):
    with TrialRunner(Walk, metric="loss", path=tmp_path) as runner:
        runner.add_trial({"deep": nested(kind, 99)})
        for depth in (100, 5000):
            with pytest.raises((TypeError, ValueError), match=r"nested|recursion"):
                runner.add_trial({"deep": nested(kind, depth)})
    (trial,) = TrialRunner.restore(tmp_path, Walk).trials
    assert trial.config == {"deep": nested(kind, 99)}


class OneWay:
    def __reduce__(self):
        return int, ("no number",)


def test_what_would_not_read_back_is_refused_and_msgpack_s_own_types_are_kept(tmp_path):
    config = {"ext": msgpack.ExtType(1, b"\x90"), "buffer": bytearray(b"a"), "least": -(2**63)}
    with TrialRunner(Walk, metric="loss", path=tmp_path) as runner:
        with pytest.raises(TypeError, match=r"OneWay .*unpickled"):
            runner.add_trial({"value": OneWay()})
        runner.add_trial(config)
    (trial,) = TrialRunner.restore(tmp_path, Walk).trials
    assert repr(trial.config) == repr(config)


def test_a_checkpoint_that_is_abandoned_while_it_is_written_leaves_no_file(sample, monkeypatch):
    gate, write = trainables.Gate(), store.writing_atomically
    monkeypatch.setattr(store, "writing_atomically", lambda *a: (gate.pass_through(), write(*a))[1])

    async def abandon():
        ours = checkpoints.TrialFiles(store.CheckpointStore(sample), journal.Journal(sample))
        writing = asyncio.create_task(ours.write(9, 1, [b"state"]))
        await asyncio.to_thread(gate.wait)
        writing.cancel()
        await asyncio.wait([writing])
        gate.open()
        await ours.settle()

    before = files(sample)
    asyncio.run(abandon())
    assert files(sample) == before


def test_a_read_only_experiment_can_be_read(sample, monkeypatch):
    def refuse(path, mode):  # Permissions would not stop root.
        raise OSError(errno.EROFS, "Read-only file system", path)

    monkeypatch.setattr("dask_gang._storage.files.open", refuse, raising=False)
    runner = TrialRunner.restore(sample, Walk)
    assert runner.trials[0].results == walk(0, 6)
    with pytest.raises(OSError, match="Read-only"):
        runner.add_trial({"seed": 6})


def test_ctrl_c_within_add_trial_leaves_a_sound_journal(tmp_path, monkeypatch):
    append = journal.Journal.append

    def interrupted(self, record):
        append(self, record)
        raise KeyboardInterrupt

    with TrialRunner(Walk, metric="loss", path=tmp_path) as runner:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(journal.Journal, "append", interrupted)
            runner.add_trial({"seed": 0})
        runner.add_trial({"seed": 1})
    assert summary(TrialRunner.restore(tmp_path, Walk)) == [("PENDING", {"seed": 1}, [], 0)]
