"""A short version of the chaos benchmark."""

import subprocess
import sys

import pytest
from clusters import TESTS

pytestmark = pytest.mark.timeout(400)


def chaos(*arguments):
    command = [sys.executable, TESTS.parent / "benchmarks" / "chaos.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_gangs_survive_every_kind_of_fault(isolation):
    run = chaos("--jobs", "100", "--jobs-per-fault", "6", "--isolation", isolation)
    assert run.returncode == 0, run.stdout + run.stderr
    for fault in ("interrupt", "kill worker", "kill client", "freeze worker", "freeze client"):
        assert fault in run.stdout


def test_each_detached_job_has_one_outcome_although_the_scheduler_is_killed():
    run = chaos("--jobs", "16", "--jobs-per-fault", "4", "--detached")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "'kill scheduler': 2" in run.stdout


def test_checker_fails_without_exclusion():
    run = chaos("--jobs", "20", "--no-exclusion")
    assert run.returncode == 1
    assert " ran job " in run.stdout
