"""What a user would otherwise find out too late is said at once."""

import pytest
from clusters import module_client
from test_cli import dask_gang

from dask_gang import _archive, submit_gang

client = module_client(1)


@pytest.mark.slow
def test_the_commands_name_ignored_entries_and_other_jobs_of_the_name(client, tmp_path):
    def command(name, *words):
        done = dask_gang(name, client.scheduler.address, *words)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip(), done.stderr

    (tmp_path / "data").mkdir()
    (tmp_path / ".gitignore").write_text("data/")
    words = "--size", 2, "--detach", "--name", "twice", "--working-dir", tmp_path, "--", "true"
    first, notices = command("run", *words)
    assert ".gitignore: data/" in notices and "Other jobs" not in notices
    second, notices = command("run", *words)
    assert first in notices and second not in notices
    said, notices = command("cancel", "twice")
    assert second in said and first in notices
    assert command("cancel", first) == (f"Cancelled {first}.", "")


@pytest.mark.parametrize("checkpoint", [None, 1])
def test_the_log_says_when_a_retry_has_no_checkpoint(client, checkpoint):
    def train(rank):
        rank.report({}, checkpoint=checkpoint)
        return 1 / rank.attempt

    job = submit_gang(train, size=1, retries=1)
    assert job.result() == [1]
    assert ("No checkpoint" in job.logs()) == (checkpoint is None)


def test_equal_snapshots_know_their_own_folders_and_outlive_each_other(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.py").write_text("rate = 1")
    first, second = _archive.take(tmp_path / "a"), _archive.take(tmp_path / "b")
    assert first == second and (first.folder.name, second.folder.name) == ("a", "b")
    del first
    assert b"rate = 1" in _archive.archives[second].read(0, -1)
