"""What ``dask gang run`` does."""

from __future__ import annotations

import inspect
import signal
import sys
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import click
from distributed import Client

from dask_gang._channel.client import ask_scheduler, open_channel_of
from dask_gang._cli.commands import Connection, Unreachable, echo, silence_dask
from dask_gang._cli.gang_options import flag_of
from dask_gang._errors import GangError, RankExitError
from dask_gang._jobs.handle import Job
from dask_gang._jobs.messages import SignalJob
from dask_gang._jobs.record import CANCELLED_CODE, failure_code
from dask_gang._jobs.submit import submit_driver, submit_gang
from dask_gang._runtime import clients
from dask_gang._spec import OPTIONS, check_spec
from dask_gang._text import printable

#: For how many seconds at most the command waits for its ranks to be gone.
_PATIENCE = 15
#: The signals that the command passes on to the ranks, and the seconds that those then have to end.
#: Both are as under torchrun.
_PASSED_ON, _AFTER_SIGNAL = ("SIGTERM", "SIGHUP", "SIGQUIT"), 30


class _Signalled(KeyboardInterrupt):
    """The command has got a signal to pass on. The argument is the signal's number."""


class Manner(NamedTuple):
    cwd: str | None
    retries: int
    path: str | None
    resume: bool
    detach: bool
    driver: bool


def run(
    connection: Connection, command: Sequence[str], manner: Manner, options: dict[str, Any]
) -> None:
    given = {name: value for name, value in options.items() if _is_given(name, value)}
    if manner.resume and manner.path is None:
        raise click.UsageError("--resume needs the --path to resume from.")
    folder = {} if manner.path is None else {"path": manner.path, "resume": manner.resume}
    if manner.driver and (
        extra := {*given, *folder} - inspect.signature(submit_driver).parameters.keys()
    ):
        flags = ", ".join(sorted(map(flag_of, extra)))
        raise click.UsageError(f"A driver reserves its gangs itself, so it takes no {flags}.")
    try:
        # The snapshot of a working_dir is taken here, once.
        spec = check_spec({**given, "isolation": "process"})
    except (TypeError, ValueError) as error:
        raise click.UsageError(str(error)) from None
    given.update(working_dir=spec["working_dir"], cwd=manner.cwd, retries=manner.retries, **folder)
    silence_dask()
    # A shell makes its background jobs ignore this signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with connection.client() as client:
        try:
            if manner.driver:
                echo(submit_driver(list(command), **given).id)
            elif manner.detach:
                echo(submit_gang(list(command), detach=True, **given).id)
            else:
                _see_through(client, submit_gang(list(command), **given))
        except KeyboardInterrupt:
            sys.exit(CANCELLED_CODE)
        except CancelledError:
            _fail("the job was cancelled from another client", CANCELLED_CODE)
        except RankExitError as error:
            # The rank's last output has been shown already.
            _fail(str(error).partition(" Its last output:")[0], failure_code(error.returncode))
        except (GangError, OSError, ValueError) as error:
            code = 1 if client.status == "running" else Unreachable.exit_code
            is_about_command = getattr(error, "filename", None) != manner.cwd
            if isinstance(error, FileNotFoundError | PermissionError) and is_about_command:
                code = 127 if isinstance(error, FileNotFoundError) else 126  # As in a shell.
            _fail(printable(" ".join([str(error), *getattr(error, "__notes__", ())])), code)


def _is_given(name: str, value: object) -> bool:
    return value not in (None, {}, OPTIONS[name].default)


def _see_through(client: Client, job: Job[Any]) -> None:
    def interrupt(number: int, frame: object) -> None:
        raise _Signalled(number)

    try:
        for number in signal.Signals:
            if number.name in _PASSED_ON and signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, interrupt)
        job.result()
    except _Signalled as signalled:
        question = SignalJob(job.id, signalled.args[0])
        with suppress(Exception, CancelledError, KeyboardInterrupt):  # The command ends either way.
            clients.call(client, lambda: ask_scheduler(client, question))
            job.result(_AFTER_SIGNAL)
        sys.exit(128 + question.number)
    finally:
        job.cancel()
        _wait_for_last_output(client)


def _fail(text: str, code: int) -> NoReturn:
    click.ClickException(text).show()
    sys.exit(code)


def _wait_for_last_output(client: Client) -> None:
    """Wait until the ranks can print no more, which is when the channel has no listener left.

    A second Ctrl-C ends the wait.
    """
    deadline = time.monotonic() + _PATIENCE
    with suppress(KeyboardInterrupt):
        while (channel := open_channel_of(client)) and channel.listeners:
            if time.monotonic() > deadline:
                return
            time.sleep(0.02)
