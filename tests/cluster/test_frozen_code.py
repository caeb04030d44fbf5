"""A ``working_dir`` reaches its ranks, whoever else has frozen while bringing the same one."""

import os
from pathlib import Path

import pytest
from clusters import PATIENCE, other_client, until

from dask_gang import submit_gang
from dask_gang._channel.bootstrap import PLUGIN_NAME
from dask_gang._code import worker as code
from dask_gang._jobs.scheduler import JobService


@pytest.fixture(autouse=True)
def quick_silence(monkeypatch):
    monkeypatch.setattr(code, "_BEAT", 0.05)
    monkeypatch.setattr(code, "_SILENCE", 1)


@pytest.fixture
def project(tmp_path):
    (tmp_path / "data").write_bytes(os.urandom(3 * 2**20))
    return tmp_path


def look(rank):
    return os.getcwd(), len(Path("data").read_bytes())


def drafts(client):
    disk = client.cluster.scheduler.plugins[PLUGIN_NAME].service(JobService).disk
    return list(disk.root.glob("code/*.tar.*"))


@pytest.mark.slow
def test_a_client_that_freezes_while_it_sends_holds_up_no_other(client, project):
    source = f"""
    import os, dask_gang
    from dask_gang._archive import Archive

    def read(archive, offset, size, read=Archive.read):
        if offset:
            print("begun")
            os.kill(os.getpid(), signal.SIGSTOP)
        return read(archive, offset, size)

    Archive.read = read
    dask_gang.submit_gang(id, size=1, working_dir={str(project)!r}).result()
    """
    with other_client(client, source) as frozen:
        assert frozen.stdout.readline() == "begun\n"
        seen = submit_gang(look, size=3, working_dir=project).result(PATIENCE)
        assert len(set(seen)) == 1 and seen[0][1] == 3 * 2**20
        assert drafts(client)
    until(lambda: not drafts(client))


def test_a_worker_that_freezes_while_it_unpacks_holds_up_no_sibling(client, project, monkeypatch):
    """What a frozen worker leaves is a locked file that nobody touches."""
    get, turns = code.Copy.get, []

    async def get_behind_another(copy):
        copy.folder.parent.mkdir(exist_ok=True)
        turns.append(turns or code._take_turn(Path(f"{copy.folder}.turn")))
        await get(copy)

    monkeypatch.setattr(code.Copy, "get", get_behind_another)
    seen = submit_gang(look, size=2, working_dir=project).result(PATIENCE)
    with turns[0]:
        os.unlink(turns[0].name)
    assert [size for _, size in seen] == [3 * 2**20] * 2
    assert len({folder for folder, _ in seen}) == 1
