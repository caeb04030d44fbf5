"""The last column of ``dask gang jobs``."""

from dask_gang._text import gist


def test_a_failed_program_shows_its_exception():
    text = gist("exited with code 1. Its last output:\n  Traceback:\n  KeyError: 'rate'\n")
    assert text.startswith("exited with code 1") and text.endswith("KeyError: 'rate'")
    assert "\n" not in text and "Traceback" not in text


def test_a_first_line_that_is_whole_stands_alone():
    assert gist("rank 1 has stalled\n  its stack") == "rank 1 has stalled"
