"""The manual's trial with PyTorch DDP."""

import re

import pytest
from clusters import TESTS
from test_docs import run

from dask_gang.trials import TrialRunner

torch = pytest.importorskip("torch")


def test_a_model_on_the_ranks_pauses_and_resumes_as_if_undisturbed(process_client, monkeypatch):
    page = TESTS.parent / "docs/trials-distributed.md"
    section = page.read_text().split("## PyTorch DDP")[1]
    example = run(re.search(r"```py\n(.*?)```", section, re.DOTALL)[1], page.name, monkeypatch)
    paused = example.runner.best
    assert [len(trial.results) for trial in example.runner.trials] == [1, 4]
    options = {"max_steps": 4, "workers_per_trial": 2, "search": [paused.config]}
    undisturbed = TrialRunner(example.Network, metric="loss", **options)
    undisturbed.run()
    assert paused.results == undisturbed.best.results
    assert paused.score < paused.results[0]["loss"] / 2
    assert torch.equal(example.model.weight, undisturbed.best.checkpoint["model"]["weight"])
