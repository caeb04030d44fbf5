"""A program does not go on from the checkpoint of its earlier code, unless it is told to."""

import pytest

from dask_gang import CheckpointError, submit_gang

TRAIN = """
import dask_gang, model
rank = dask_gang.current_rank()
weight = (rank.checkpoint or 0) + model.RATE
rank.report({"weight": weight}, checkpoint=weight)
"""


@pytest.mark.slow
def test_an_edit_in_the_working_dir_is_refused(client, tmp_path):
    def weight(**options):
        options.update(size=1, working_dir=project, path=tmp_path / "run")
        job = submit_gang(["python", "train.py"], **options)
        job.result()
        return job.checkpoint

    (project := tmp_path / "project").mkdir()
    (project / "train.py").write_text(TRAIN)
    (project / "model.py").write_text("RATE = 1")
    assert weight() == 1
    (project / "notes.py").write_text("unrelated = True")
    assert weight() == 2
    (project / "model.py").write_text("RATE = 10")
    with pytest.raises(CheckpointError, match=r"module model differs.*resume=True"):
        weight()
    assert weight(resume=True) == 12
