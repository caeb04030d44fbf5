"""A program written against a release still finds its names, commands and settings."""

import dataclasses

import public_api
import pytest
from public_api import RELEASES, breaks, describe, recorded

import dask_gang


@pytest.mark.parametrize("section", ["exports", "commands", "settings"])
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_nothing_of_a_release_is_lost(release, section):
    old = recorded(release, section)
    if section == "settings" and release.name == "release-0.1.0":
        old["gang.inspection.page"] = "auto"  # It follows Dask's own pages, which are served.
        old["gang.max-overtakes"] = "auto"  # That is 8 as before, but more for a wide gang.
    assert breaks(old, getattr(public_api, section)()) == []


def test_the_first_release_is_recorded():
    assert "dask_gang.reserve" in recorded(RELEASES[0], "exports")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(a, b=1)", "(a)"),
        ("(a, b=1)", "(a, c=1)"),
        ("(a, b=1)", "(a, b=2)"),
        ("(a, b=1)", "(a, b=True)"),
        ("(a, b=1)", "(a, b)"),
        ("(a, b=1)", "(a, *, b=1)"),
        ("(a, b=1)", "(a, /, b=1)"),
        ("(a, b=1)", "(a, c=0, b=1)"),
        ("(a, b=1)", "(a, b=1, *, c)"),
        ("(a=1, b=1)", "(b=1, a=1)"),
        ("(a, *args)", "(a, b=1, *args)"),
        ("(a, *args)", "(a)"),
        ("(a, /, **kwargs)", "(a, **kwargs)"),
        ("(a, **kwargs)", "(a)"),
        ("()", "number"),
        ({"a": {"b": 1}}, {"a": {}}),
        ({"a": {"b": 1}}, {"a": 1}),
        (["GangError", "TimeoutError"], ["GangError"]),
        ("10s", "20s"),
        (1, True),
    ],
    ids=str,
)
def test_a_removal_or_a_change_is_a_break(old, new):
    (problem,) = breaks({"thing": old}, {"thing": new})
    assert problem.startswith("thing ")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(a, b=1)", "(a, b=1, c=2)"),
        ("(a, b=1)", "(a=0, b=1, *args, c=2, **kwargs)"),
        ("(*, a=1, b=2)", "(*, b=2, c=3, a=1)"),
        ("(a, /, *args)", "(renamed, /, *others)"),
        ({"a": {"b": 1}}, {"a": {"b": 1, "c": 2}, "d": 3}),
        (["GangError"], ["NewError", "GangError"]),
    ],
    ids=str,
)
def test_an_addition_is_no_break(old, new):
    assert breaks({"thing": old}, {"thing": new}) == []


def test_damage_to_the_real_package_is_found(monkeypatch):
    monkeypatch.setattr(dask_gang, "__all__", sorted({*dask_gang.__all__} - {"gather"}))
    monkeypatch.setattr(dask_gang.MultiLock, "acquire", lambda self, timeout=None: True)
    monkeypatch.setattr(dask_gang, "DeadlockError", type("DeadlockError", (Exception,), {}))
    monkeypatch.setattr(dask_gang.Gang, "added", lambda self: None, raising=False)
    found = breaks(recorded(RELEASES[0], "exports"), public_api.exports())
    assert [problem.split(" was ")[0] for problem in found] == [
        "dask_gang.DeadlockError > is a has lost GangError",
        "dask_gang.MultiLock > .acquire",
        "dask_gang.gather is gone",
    ]


def test_an_attribute_may_become_a_property_but_not_another_kind_of_value():
    @dataclasses.dataclass
    class Old:
        names: list
        size: int

    @dataclasses.dataclass
    class New:
        names: dict
        size = property(lambda self: len(self.names))

    assert breaks(describe(Old([], 0)), describe(New({}))) == [
        ".names was 'list' and is now 'dict'"
    ]
