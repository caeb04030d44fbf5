"""What ``dask gang run`` does."""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import click
from distributed import Client

from dask_gang._channel.client import open_channel_of
from dask_gang._cli.commands import Connection, Unreachable, silence_dask
from dask_gang._errors import GangError, RankExitError
from dask_gang._gangs.client.reserve import reserve
from dask_gang._text import printable

#: For how many seconds at most the command waits for its ranks to be gone.
_PATIENCE = 15


def run(
    connection: Connection, command: Sequence[str], cwd: str | None, options: dict[str, Any]
) -> None:
    try:
        gang = reserve(isolation="process", **options)
    except (TypeError, ValueError) as error:
        raise click.UsageError(str(error)) from None
    silence_dask()
    # A shell makes its background jobs ignore this signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with connection.client() as client:
        try:
            try:
                with gang:
                    gang.launch(command, cwd=cwd)
            finally:
                _wait_for_last_output(client)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except RankExitError as error:
            # Its last output has been shown already.
            code = error.returncode or 1
            _fail(str(error).partition(" Its last output:")[0], code if code > 0 else 128 - code)
        except (GangError, OSError, ValueError) as error:
            code = 1 if client.status == "running" else Unreachable.exit_code
            if isinstance(error, FileNotFoundError | PermissionError) and error.filename != cwd:
                code = 127 if isinstance(error, FileNotFoundError) else 126  # As in a shell.
            _fail(printable(" ".join([str(error), *getattr(error, "__notes__", ())])), code)


def _fail(text: str, code: int) -> NoReturn:
    click.ClickException(text).show()
    sys.exit(code)


def _wait_for_last_output(client: Client) -> None:
    """The channel has a listener for as long as ranks may print. A second Ctrl-C ends the wait."""
    deadline = time.monotonic() + _PATIENCE
    with suppress(KeyboardInterrupt):
        while (channel := open_channel_of(client)) and channel.listeners:
            if time.monotonic() > deadline:
                return
            time.sleep(0.02)
