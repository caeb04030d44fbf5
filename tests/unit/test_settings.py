"""Settings as people type them, and mistakes in them."""

import dask
import pytest

from dask_gang import GangPlugin, Pool
from dask_gang._config import DEFAULTS
from dask_gang._runtime import settings
from dask_gang.trials import Trainable, TrialRunner


def names(section, prefix):
    for key, value in section.items():
        if isinstance(value, dict) and f"{prefix}{key}" not in settings._SETTINGS:
            yield from names(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"


def test_every_default_has_a_parser_that_takes_it():
    assert sorted(names(DEFAULTS, "")) == sorted(settings._SETTINGS)
    settings.check()


@pytest.mark.parametrize(
    ("setting", "spellings", "value"),
    [
        (settings.DRAIN_RESTART, ["off", "No", "false", " FALSE ", 0, "0", False], False),
        (settings.INSPECTION_PAGE, ["on", "yes", "True", 1], True),
        (settings.DRAIN_GRACE, ["10s", "10 s", "10", 10, "10 seconds", "10000ms"], 10),
        (settings.TASKS_PATIENCE, ["off", False, None, "null", "never", float("inf")], None),
        (settings.DRAIN_GRACE, [".5s", " .5 s", ".5", "0.5s", 0.5], 0.5),
        (settings.PROCESSES_GRACE, ["off", False, None, "never"], None),
        (settings.MAX_NAMES, [1000, "1000", " 1000", 1e3, "1e3", "1_000"], 1000),
    ],
)
def test_spellings(setting, spellings, value):
    for spelling in spellings:
        with dask.config.set({setting.name: spelling}):
            assert setting.get() == value


@pytest.mark.parametrize("bad", ["banana", -1, [1], 10**400], ids=lambda bad: type(bad).__name__)
@pytest.mark.parametrize("name", settings._SETTINGS)
def test_a_bad_value_is_named(name, bad):
    if (name, bad) == ("gang.processes.preload", "banana"):
        bad = "torch.nn"  # Any word could be a package.
    if (name, bad) == ("gang.jobs.folder", "banana"):
        bad = "s3://bucket"  # Or a folder.
    with dask.config.set({name: bad}), pytest.raises(ValueError, match=name):
        settings.check()


@pytest.mark.parametrize(
    ("config", "text"),
    [
        ({"gang.drain.grase": 1}, r"gang.drain.grase \(did you mean gang.drain.grace"),
        ({"gang.drain": "off"}, "gang.drain is a section"),
        ({"gang_log_after": 1}, "DASK_GANG__LOG_AFTER"),
    ],
)
def test_an_unknown_key_is_named(config, text):
    with dask.config.set(config), pytest.raises(ValueError, match=text):
        settings.check()


def test_setting_a_whole_section_keeps_the_other_defaults():
    with dask.config.set({"gang": {"drain": {"restart": "no"}}}):
        settings.check()
        assert (settings.DRAIN_RESTART.get(), settings.DRAIN_GRACE.get()) == (False, 10)


class Step(Trainable):
    def step(self):
        return {"loss": 0}


@pytest.mark.parametrize(
    "make", [GangPlugin, lambda: Pool(dict), lambda: TrialRunner(Step, metric="loss")]
)
def test_settings_are_checked_when_things_are_made(make):
    with dask.config.set({"gang.drain.restart": "maybe"}):
        with pytest.raises(ValueError, match=r"gang.drain.restart"):
            make()
