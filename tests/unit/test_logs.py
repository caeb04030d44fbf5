"""Lines, the files of a log, and the curves of a job."""

import resource
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_gang._jobs.record import Course
from dask_gang._logs import book
from dask_gang._logs.lines import Lines


@pytest.mark.parametrize("step", [1, 3, 1000])
@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("a\n\nb", ["a", "", "b"]),
        ("a\r\nb\r\n", ["a", "b"]),
        ("\r1%\r2%\r100%\ndone\n", ["100%", "done"]),
        ("1/2\r2/2\r\n", ["2/2"]),
        ("\x1b[32mok\x1b[0m\n", ["ok"]),
        ("1/2\b\b\b\r2/2\n", ["2/2"]),
        ("\r0/2\n\rin 1\x1b[A\n\rin 2\x1b[A\r2/2\nend\n", ["2/2", "end"]),
    ],
)
def test_lines_are_what_a_terminal_ends_up_showing(text, lines, step):
    cutter = Lines()
    found = [line for at in range(0, len(text), step) for line in cutter.feed(text[at : at + step])]
    assert found + cutter.end() == lines


def test_a_bar_that_never_ends_takes_no_memory():
    cutter = Lines()
    assert not [line for n in range(50_000) for line in cutter.feed(f"\r{n}")]
    assert cutter.unfinished == "49999"


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=12))
def test_a_log_keeps_its_beginning_and_its_end_within_its_limit(tmp_path_factory, batches):
    folder, written = tmp_path_factory.mktemp("log"), []
    for count in batches:
        written += (new := [f"line {len(written) + n}" for n in range(count)])
        book.append(folder, "".join(f"{line}\n" for line in new).encode(), 1000)
    text, offset = b"", 0
    while (part := book.read(folder, offset, 64))[0]:
        text, offset = text + part[0], part[1]
    lines = text.decode().splitlines()
    gap = next((n for n, line in enumerate(lines) if "dropped" in line), len(lines))
    head, tail = lines[:gap], lines[gap + 1 :]
    assert head == written[: len(head)] and tail == written[len(written) - len(tail) :]
    assert head == written or (len(head) > 20 and len(tail) > 40)
    assert sum(file.stat().st_size for file in folder.iterdir()) <= 1000
    assert book.last_lines(folder, 3) == written[-3:]


def test_a_write_that_fails_leaves_no_half_line(tmp_path):
    book.append(tmp_path, b"first\n", 1000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9, limits[1]))
    try:
        with pytest.raises(OSError):
            book.append(tmp_path, b"second\n", 1000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    book.append(tmp_path, b"third\n", 1000)
    assert book.read(tmp_path, 0, 1000) == (b"first\nthird\n", book.end(tmp_path))


def test_a_curve_is_thinned_evenly_and_forgets_what_is_replayed():
    course = Course()
    for number in range(1, 20_001):
        course.add(0, number, [(number, {"loss": 1 / number})], {})
    numbers = [x for x, _ in course.curves["loss"]]
    assert 128 <= len(numbers) <= 256 and (numbers[0], numbers[-1]) == (1, 20_000)
    assert max(b - a for a, b in pairwise(numbers)) < 500
    course.resume(10_000)
    assert course.curves["loss"][-1][0] <= 10_000 and course.resumptions == [10_000]
