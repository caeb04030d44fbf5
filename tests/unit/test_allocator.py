"""The allocator's rules, one example each. test_allocator_model.py tries them in combination."""

import ast
import copy
from pathlib import Path

import pytest
from allocator_checks import validate

from dask_gang._leases import allocator as package
from dask_gang._leases.allocator import Allocator, Deadlocked, Granted


class Checked(Allocator):
    """Validates after every event, and gives the ids of those granted."""

    def _settle(self):
        self.decisions = super()._settle()
        validate(self)
        return [decision.id for decision in self.decisions if isinstance(decision, Granted)]


def test_waiter_holds_nothing():
    allocator = Checked(8)
    assert allocator.request("holder", "b") == ["holder"]
    assert allocator.request("waiter", "ab") == []
    assert allocator.request("passer", "a") == ["passer"]
    assert allocator.release("holder") == []
    assert allocator.release("passer") == ["waiter"]


def test_names_are_kept_as_they_come_free():
    allocator = Checked(1)
    allocator.request("holder", "b")
    allocator.request("waiter", "ab")
    assert allocator.request("first", "a") == ["first"]
    assert allocator.request("second", "a") == []
    assert allocator.release("first") == []
    assert allocator.explain("second").kept == (("a", "waiter"),)
    assert allocator.request("urgent", "a", priority=1) == ["urgent"]
    allocator.release("urgent")
    assert allocator.release("waiter") == ["second"]


def test_a_name_that_a_starved_waiter_leaves_goes_to_the_first_that_it_was_kept_from():
    allocator = Checked(0)
    allocator.request("holder", "abc")
    allocator.request("urgent", "az", priority=2)
    allocator.request("starved", "bc", 1)
    allocator.request("next", "bc", 1)
    assert allocator.release("holder") == ["urgent", "starved", "next"]


def test_child_does_not_count_as_passing():
    allocator = Checked(1)
    allocator.request("holder", "b")
    allocator.request("waiter", "ab")
    allocator.request("parent", "z")
    for _ in range(3):
        assert allocator.request("child", "a", parent="parent") == ["child"]
        allocator.release("child")
    assert allocator.request("passer", "a") == ["passer"]


def test_child_passes_a_starved_waiter_once_that_waits_for_its_parent():
    allocator = Checked(0)
    allocator.request("p", "a")
    allocator.request("q", "c")
    allocator.request("starved", "bc")
    assert allocator.request("p's child", "b", parent="p") == []
    assert allocator.request("q's child", "a", parent="q") == ["p's child"]


def test_cycle_of_three():
    allocator = Checked(8)
    for name in "abc":
        allocator.request(name.upper(), name)
    allocator.request("A wants", "b", parent="A")
    allocator.request("B wants", "c", parent="B")
    assert allocator.request("C wants", "a", parent="C") == []
    cycle = (("C wants", "a", "A"), ("A wants", "b", "B"), ("B wants", "c", "C"))
    assert allocator.decisions == [Deadlocked("C wants", cycle)]
    assert allocator.release("C") == ["B wants"]


def test_cycle_with_a_way_out_is_none():
    allocator = Checked(8)
    allocator.request("parent", "a")
    allocator.request("other", "b")
    allocator.request("child", "ab", 1, parent="parent")
    assert allocator.decisions == []
    assert allocator.release("other") == ["child"]


def test_sub_lease_inherits_from_its_lender():
    allocator = Checked(8)
    allocator.request("gang", "ab", lends=True)
    allocator.request("next", "a")
    assert allocator.request("run", "ab", parent="gang") == ["run"]
    assert allocator.release("gang") == []
    assert allocator.shrink("run", "b") == []
    assert allocator.shrink("run", "a") == ["next"]


def test_nothing_is_kept_for_an_infeasible_request():
    allocator = Checked(0)
    allocator.set_group("any", "ab")
    allocator.request("large", count=3, group="any")
    assert allocator.explain("large").infeasible
    assert allocator.request("small", count=1, group="any") == ["small"]
    assert allocator.set_group("any", "abcd") == ["large"]


@pytest.mark.parametrize(
    "event",
    [
        lambda a: a.request("holder", "z"),
        lambda a: a.request("new", ""),
        lambda a: a.request("new", "zz"),
        lambda a: a.request("new", "z", 2),
        lambda a: a.request("new", "z", parent="waiter"),
        lambda a: a.request("new", "z", parent="nobody"),
        lambda a: a.request("new", count=1, group="none"),
        lambda a: a.request("new", count=1, group="any", parent="holder"),
        lambda a: a.release("nobody"),
        lambda a: a.shrink("holder", "az"),
        lambda a: a.shrink("waiter", "a"),
        lambda a: a.drop_group("any"),
    ],
)
def test_illegal_event_raises_and_changes_nothing(event):
    def state():
        return {id: list(allocator.held(id)) for id in allocator.requests}, copy.copy(
            allocator.books.entries
        )

    allocator = Checked(8)
    allocator.set_group("any", "a")
    allocator.request("holder", "a", lends=True)
    allocator.request("waiter", count=1, group="any")
    before = state()
    with pytest.raises((KeyError, ValueError)):
        event(allocator)
    validate(allocator)
    assert state() == before


def test_validate_notices_a_second_holder():
    allocator = Checked(8)
    allocator.request("one", "a")
    allocator.request("two", "b")
    allocator.requests["two"].held["a"] = allocator.books.entries[None, "a"]
    with pytest.raises(AssertionError):
        validate(allocator)


def test_it_is_pure():
    allowed = {"__future__", "bisect", "collections", "dataclasses", "heapq", "itertools"}
    allowed |= {"collections.abc", "math", "operator", "typing"}
    for file in Path(package.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
                assert module in allowed or module.startswith(package.__name__), (file, module)
