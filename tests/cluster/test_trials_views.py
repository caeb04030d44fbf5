"""The progress table, the data frame and the plot."""

import io
import math
import os
import sys

import pytest
import trainables
from clusters import TESTS
from trainables import Scripted, Walk, seeds

from dask_gang.trials import TrialRunner

lab = trainables.lab
NASTY = "<img src=x>\x1b[2J"


@pytest.fixture
def runner(client):
    runner = TrialRunner(Scripted, metric="loss", max_steps=2)
    for name, losses in [("a", [3, 2]), (NASTY, [4, 1]), ("c", [0, math.nan]), ("d", [0])]:
        results = [{"loss": loss, "status": "fine"} for loss in losses]
        runner.add_trial({"name": name, "results": results})
    runner.run()
    runner.add_trial({"name": "e"})
    return runner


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


def test_the_table_stays_small():
    runner = TrialRunner(Walk, metric="loss")
    for seed in range(1000):
        runner.add_trial({"seed": seed, **{f"p{n}": "x" * 1000 for n in range(20)}})
    assert len(runner._repr_html_()) < 30_000 and "and 988 more" in runner._repr_html_()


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


@pytest.mark.extras
def test_progress_in_a_notebook_updates_one_output(client, monkeypatch):
    nbclient, v4 = pytest.importorskip("nbclient"), pytest.importorskip("nbformat").v4
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(TESTS.parent), str(TESTS)]))
    cell = v4.new_code_cell(
        "from distributed import Client\n"
        "from trainables import Walk, seeds\n"
        "from dask_gang.trials import TrialRunner\n"
        f"with Client({client.scheduler.address!r}):\n"
        "    TrialRunner(Walk, metric='loss', max_steps=1, search=seeds(3)).run()"
    )
    nbclient.NotebookClient(v4.new_notebook(cells=[cell])).execute()
    (output,) = (output for output in cell.outputs if output.output_type == "display_data")
    assert "3 of 3 trials ended" in output.data["text/html"]


@pytest.mark.extras
def test_the_plot(runner):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    ax = runner.plot(figure.subplots())
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == ["best: trial 1, 1", "finished (2)", "failed (1)"]
    assert ax.collections[0].get_segments()[0].tolist() == [[1, 4], [2, 1]]
    assert ax.get_ylabel() == "loss (lower is better)"
    TrialRunner(Walk, metric="$\\loss$").plot(figure.add_subplot())
    figure.savefig(io.BytesIO())
