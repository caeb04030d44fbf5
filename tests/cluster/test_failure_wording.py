"""What errors and `status` say of a rank that has exited, and of a job that has resumed."""

import re

import pytest
from clusters import module_client, until
from distributed import Event

from dask_gang import RankExitError, reserve, status, submit_gang, timeline

client = module_client(1)

EXIT = ["sh", "-c", "exit 3"]


def mentions(text):
    """How often a text names rank 0, and how often a worker."""
    return text.count("rank 0"), text.count("127.0.0.1")


def with_notes(error):
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def test_the_exit_of_a_launched_program_names_its_rank_and_worker_once(client):
    with reserve(1) as gang, pytest.raises(RankExitError, match="code 3") as caught:
        gang.launch(EXIT)
    assert mentions(with_notes(caught.value)) == (1, 1)
    run = [span for span in timeline().spans if (span.kind, span.state) == ("run", "held")][-1]
    assert mentions(run.error) == (1, 1)


@pytest.mark.parametrize("detach", [False, True])
def test_the_exit_of_a_job_names_its_rank_and_worker_once(client, detach):
    job = submit_gang(EXIT, size=1, detach=detach)
    assert mentions(with_notes(job.exception())) == (1, 1)
    assert mentions(job.attempts[0].reason) == (1, 1)


def test_an_exit_error_that_a_rank_raises_says_which_rank_that_was(client):
    def fail(rank):
        raise RankExitError("of another gang", 7, 3)

    with reserve(1) as gang, pytest.raises(RankExitError) as caught:
        gang.run(fail)
    assert mentions(with_notes(caught.value)) == (1, 1)


def test_a_resumed_job_counts_its_reports_on_from_its_checkpoint(client):
    def train(rank):
        for step in range(rank.checkpoint or 0, 5):
            rank.report({"step": step, "attempt": rank.attempt}, step + 1 if step == 2 else None)
            if (step, rank.attempt) == (3, 0):
                raise ValueError("bad batch")
        Event("seen").wait()

    job = submit_gang(train, size=1, retries=1)
    until(lambda: {"step": 4, "attempt": 1} in job.reports)
    (run,) = (now := status()).runs
    Event("seen").set()
    job.result()
    assert (run.attempt, run.reports, len(job.reports)) == (1, 5, 5)
    assert re.search(r"ATTEMPT +REPORTS.*\n *\S+ +1 +5 ", repr(now))
