"""The last column of ``dask gang jobs``."""

from types import SimpleNamespace

from dask_gang._cli.job_commands import _why


def why(error):
    return _why(SimpleNamespace(error=error), None)


def test_a_failed_program_shows_its_exception():
    text = why("exited with code 1. Its last output:\n  Traceback:\n  KeyError: 'rate'\n")
    assert text.startswith("exited with code 1") and text.endswith("KeyError: 'rate'")
    assert "\n" not in text and "Traceback" not in text


def test_a_first_line_that_is_whole_stands_alone():
    assert why("rank 1 has stalled\n  its stack") == "rank 1 has stalled"
