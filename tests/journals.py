"""The sample experiment, and ways to compare experiments."""

import io
import shutil

import msgpack
import pytest
from clusters import TESTS

SAMPLE = TESTS / "samples" / "trials-v1"


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "sample")


@pytest.fixture
def sample_2(tmp_path):
    return shutil.copytree(SAMPLE.with_name("trials-v2"), tmp_path / "sample")


def kept(folder):
    """The trial and the step of each checkpoint in the folder."""
    names = (path.name.split("-") for path in (folder / "checkpoints").glob("*"))
    return sorted((int(name[1]), int(name[3])) for name in names)


def files(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != "lock"}


def summary(runner):
    return [(t.status, t.config, t.results, t.failures) for t in runner.trials]


def ends_of_records(data):
    unpacker = msgpack.Unpacker(io.BytesIO(data))
    return [unpacker.tell() for _ in unpacker]
