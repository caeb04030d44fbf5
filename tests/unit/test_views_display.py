"""Reports as text and as HTML, and their live displays."""

import asyncio
import io

from pages import Parsed

from dask_gang._display import live
from dask_gang._display.report import Column, Report, Share, Table
from dask_gang._reports.view import thinned_curves
from dask_gang._text import clip_quoted

WHY = "because the other one has not finished with it yet"


def report():
    columns = [
        Column("NAME", ["日本", "<b>"]),
        Column("UNUSED", ["", ""]),
        Column("N", ["7", "100"], "number"),
        Column("WHY", [WHY, ""], "sentence"),
    ]
    table = Table(columns, "Things", 5, "(3 not shown)")
    return Report("<i>heading", [table], [Share("done", 1200, "#123456")])


def test_text_aligns_wide_characters_and_numbers_and_omits_empty_columns():
    assert report().text().split("\n") == [
        "<i>heading",
        "1,200 done",
        "",
        "Things",
        "  NAME    N  WHY",
        f"  日本    7  {WHY}",
        "  <b>   100",
        "  (3 not shown)",
    ]


def test_a_sentence_that_does_not_fit_goes_under_its_row():
    assert report().text(50).split("\n")[4:9] == [
        "  NAME    N",
        "  日本    7",
        "       because the other one has not finished with",
        "       it yet",
        "  <b>   100",
    ]


def test_html_has_the_same_cells_as_text():
    parsed = Parsed(report().html())
    cells = {"<i>heading", "1,200 done", "NAME", "日本", "<b>", "100", WHY, "(3 not shown)"}
    assert cells <= set(parsed.texts)
    assert "b" not in parsed.tags and "UNUSED" not in parsed.texts


def test_only_long_names_in_quotes_are_cut_and_they_keep_their_ends():
    between = "it's held by 'a', and the ranks' workers are kept for"
    name = "ada's very long run-7"
    assert clip_quoted(f"{between} '{name}'", 12) == (f"{between} 'ada's...un-7'", [name])


def test_a_thinned_curve_of_whole_floats_is_not_taken_for_a_counter():
    rising, falling = [(1, 0.0), (2, 1.0)], [(1, 1.0), (2, 0.0)]
    series = {"step": rising, "accuracy": rising, "errors": falling}
    curves = thinned_curves(series, [], {"step": 1, "accuracy": 1.0, "errors": 0})
    assert [curve.label for curve in curves] == ["accuracy", "errors"]


def test_a_terminal_gets_only_what_fits(monkeypatch):
    monkeypatch.setenv("COLUMNS", "21")
    monkeypatch.setenv("LINES", "4")
    stream = io.StringIO()
    live.Screen(stream).draw(Report("x" * 30, report().tables))
    assert stream.getvalue() == "\x1b[H\x1b[J" + "x" * 17 + "...\n\n...\n"


def test_closed_output_does_not_end_the_work():
    stream, heights = io.StringIO(), []
    stream.close()

    async def work():
        with live.showing(live.Terminal(stream), lambda height: heights.append(height) or report()):
            await asyncio.sleep(0)

    asyncio.run(work())
    assert len(heights) == 2
