"""The timeline as text."""


def test_the_drawing_in_characters(monkeypatch):
    from dask_gang._views.model import Span, Timeline

    def span(name, state, workers, start, end):
        return Span("id", name, "gang", state, workers, start, end, 0, None, 0, None)

    spans = [
        span("first", "held", ("a", "b"), 0, 4),
        span("first", "draining", ("b",), 4, 6),
        span("a-long-name-12", "held", ("a",), 5, None),
    ]
    monkeypatch.setenv("COLUMNS", "32")
    assert str(Timeline(spans, {"a": "10", "b": "9"}, 0, 10, (2, 0))).split("\n") == [
        "worker 9  |[first=]xxxx        |",
        "worker 10 |[first=]  [a-l~e-12]|",
        "waiting   |2222222222          |",
        "           0 s       5 s",
        "x: draining",
    ]


def test_a_name_that_does_not_fit_gets_a_letter(monkeypatch):
    from dask_gang._views.model import Span, Timeline

    spans = [Span("id", "xgb-shallow", "gang", "held", ("a",), 0, 2.5, 0, None, 0, None)]
    monkeypatch.setenv("COLUMNS", "32")
    lines = str(Timeline(spans, {"a": "1"}, 0, 10, (), (("1", 5, None),))).split("\n")
    assert lines[0] == "worker 1 |[A==]     ...........|"
    assert lines[2:] == [".: the worker was gone", "A: xgb-shallow"]
