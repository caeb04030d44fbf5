"""One declaration of each option of a gang serves every call that takes it."""

import inspect

import click
import msgpack
import pytest
from trainables import Walk

from dask_gang import reserve, submit_gang
from dask_gang._cli import gang
from dask_gang._spec import OPTIONS, check_spec
from dask_gang.trials import TrialRunner

CALLS = [
    (reserve, {}),
    (lambda **options: submit_gang(print, **options), {}),
    (lambda **options: TrialRunner(Walk, **options), {"metric": "loss"}),
]


@pytest.mark.parametrize("function", [reserve, submit_gang, TrialRunner])
def test_a_signature_shows_every_option_with_its_default(function):
    parameters = inspect.signature(function).parameters
    for name in OPTIONS.keys() - {"size"} if function is TrialRunner else OPTIONS:
        assert parameters[name].default == OPTIONS[name].default


@pytest.mark.parametrize("function", [reserve, submit_gang])
def test_the_help_explains_every_option(function):
    assert all(f"\n{name}\n    " in function.__doc__ for name in OPTIONS)


def test_the_command_line_has_every_option_that_a_program_can_use():
    run = gang.commands["run"]
    flags = {flag for parameter in run.get_params(click.Context(run)) for flag in parameter.opts}
    missing = {name for name in OPTIONS if f"--{name.replace('_', '-')}" not in flags}
    assert missing == {"isolation"}


@pytest.mark.parametrize(("call", "given"), CALLS)
def test_every_caller_checks_alike(call, given):
    with pytest.raises(ValueError, match=r"strategy .*one of"):
        call(strategy="tight", **given)
    with pytest.raises(ValueError, match='ranks_per_worker needs isolation="process"'):
        call(ranks_per_worker=2, **given)
    with pytest.raises(TypeError, match=r"'priorty'.*'priority'"):
        call(priorty=1, **given)


def test_a_trial_must_fit_the_options_of_its_runner():
    with pytest.raises(TypeError, match="workers_per_trial"):
        TrialRunner(Walk, metric="loss", size=2)
    runner = TrialRunner(Walk, metric="loss", workers=["a", "b"])
    with pytest.raises(ValueError, match="only 2 distinct"):
        runner.add_trial({}, workers=3)
    assert not runner.trials


def test_a_checked_spec_travels_as_it_is_and_checks_the_same():
    given = {"workers": "a", "timeout": "10 s", "idle_timeout": float("inf"), "uses": {"GPU": 1}}
    spec = check_spec({**given, "isolation": "process", "env": {"A": 1}})
    assert (spec["workers"], spec["timeout"], spec["env"]) == (("a",), 10, {"A": "1"})
    assert msgpack.unpackb(msgpack.packb(spec), use_list=False) == spec == check_spec(spec)
