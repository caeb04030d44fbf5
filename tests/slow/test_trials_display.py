"""The progress table in a notebook, and the plot."""

import io
import os

import pytest
import trainables
from clusters import TESTS
from trainables import Walk

from dask_gang.trials import TrialRunner

runner = trainables.runner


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


def test_the_plot(runner):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    ax = runner.plot(figure.subplots())
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == ["best: trial 1, 1", "finished (2)", "failed (1)"]
    assert ax.collections[0].get_segments()[0].tolist() == [[1, 4], [2, 1]]
    assert ax.get_ylabel() == "loss (lower is better)"
    TrialRunner(Walk, metric="$\\loss$").plot(figure.add_subplot())
    figure.savefig(io.BytesIO())


def test_tensors_are_numbers_and_nested_results_are_columns(client):
    torch = pytest.importorskip("torch")
    runner = TrialRunner(trainables.Scripted, metric="val/loss", max_steps=1)
    for loss in (torch.tensor(0.5), torch.tensor([2.0**-20], requires_grad=True)):
        runner.add_trial({"results": [{"val": {"loss": loss, "by": {"class": 1}}}]})
    runner.run()
    frame = runner.to_dataframe()
    assert (runner.best.id, runner.best.score) == (1, 2.0**-20)
    assert frame["val/loss"].dtype == float and list(frame["val/loss"]) == [0.5, 2.0**-20]
    assert list(frame["val/by/class"]) == [1, 1]
