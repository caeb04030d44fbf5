"""The progress table and the data frame."""

import io
import sys

import pytest
import trainables
from trainables import Walk, seeds

from dask_gang.trials import TrialRunner

lab = trainables.lab
runner = trainables.runner


def test_the_data_frame(runner):
    frame = runner.to_dataframe()
    assert list(frame.index) == [0, 1, 2, 3, 4]
    assert list(frame.status) == ["TERMINATED"] * 3 + ["ERROR", "PENDING"]
    assert list(frame.steps) == [2, 2, 2, 1, 0]
    assert list(frame.loss[:2]) == [2, 1] and frame["config/name"][4] == "e"
    assert frame["result/status"][0] == "fine" and frame.error[3] is runner.trials[3].error
    curves = runner.to_dataframe(all_steps=True)
    assert curves[["trial", "step", "loss"]].values.tolist()[:3] == [
        [0, 1, 3],
        [0, 2, 2],
        [1, 1, 4],
    ]
    assert TrialRunner(Walk, metric="loss").to_dataframe().empty


def test_reprs_keep_users_text_as_text(runner):
    html = runner._repr_html_()
    assert "&lt;img src=x&gt;" in html and "<img" not in html and "\x1b" not in html
    assert "NaN" in html and "best" in html
    assert repr(runner) == (
        "<TrialRunner of Scripted: 4 of 5 trials ended, lowest loss 1 "
        "(3 TERMINATED, 1 ERROR, 1 PENDING)>"
    )
    assert repr(runner.trials[4]) == "<Trial 4: PENDING, 0 steps, {'name': 'e'}>"


class Screen(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "progress", "shown"),
    [
        (Screen, None, True),
        (Screen, False, False),
        (io.StringIO, None, False),
        (io.StringIO, True, True),
    ],
)
def test_progress_in_a_terminal_or_a_log(client, lab, monkeypatch, stream, progress, shown):
    monkeypatch.setattr(sys, "stderr", stream())
    TrialRunner(Walk, metric="loss", max_steps=1, search=seeds(3)).run(progress=progress)
    text = sys.stderr.getvalue()
    assert ("0 of 3 trials ended" in text, "3 of 3 trials ended" in text) == (shown, shown)
    assert ("\x1b" in text) == (shown and stream is Screen)
