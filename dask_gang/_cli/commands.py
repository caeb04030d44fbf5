"""What the ``dask gang`` commands do."""

from __future__ import annotations

import asyncio
import json
import logging
import re
import shutil
import socket
import ssl
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click
import dask.config
import msgspec
from distributed import Client, Security
from distributed.comm import connect, get_address_host_port, parse_address

from dask_gang import _arguments
from dask_gang._channel.client import ask_scheduler, channel_of
from dask_gang._channel.messages import Question
from dask_gang._cli import gateway
from dask_gang._display import live
from dask_gang._errors import GangError, LeaseLostError
from dask_gang._gangs.messages import Drain, GetStacks
from dask_gang._leases.messages import ForceRelease
from dask_gang._runtime import clients
from dask_gang._runtime.waiting import block_thread
from dask_gang._text import listing, printable
from dask_gang._views import model
from dask_gang._views.messages import GetStatus
from dask_gang._views.scheduler.snapshot import to_json

T = TypeVar("T")

_TLS_OPTIONS = "--tls-ca-file, --tls-cert and --tls-key"


class Unreachable(click.ClickException):
    exit_code = 3


@dataclass
class Connection:
    """The options that say how to reach the scheduler."""

    address: str | None
    scheduler_file: str | None
    tls_ca_file: str | None
    tls_cert: str | None
    tls_key: str | None
    timeout: str

    @property
    def seconds(self) -> float:
        return _seconds(self.timeout, "--timeout")

    @contextmanager
    def client(self) -> Iterator[Client]:
        """Connect a client for a block, or raise `Unreachable`. Every command connects this way."""
        address, seconds = self._address(), self.seconds
        security = self._security(address)
        try:
            asyncio.run(_probe(address, security, seconds))
            client = Client(address, security=security, timeout=seconds, name="dask-gang")
        except Exception as error:
            raise Unreachable(_why_unreachable(address, error)) from None
        try:
            yield client
        finally:
            with suppress(Exception):
                client.close(timeout=2)

    def ask(self, client: Client, question: Question[T], is_slow: bool = False) -> T:
        """Ask the scheduler, and wait for the answer: up to ``--timeout``, unless ``is_slow``."""

        async def ask_patiently() -> T:
            return await (await channel_of(client, self.seconds)).ask(question)

        try:
            ask = ask_patiently if is_slow else partial(ask_scheduler, client, question)
            answer = clients.start(client, ask)
            block_thread(answer._when_done, None if is_slow else self.seconds)
            if answer.cancel():
                raise Unreachable(f"the scheduler did not answer within {self.seconds:g} s")
            return answer.result()
        except (GangError, ValueError) as error:
            gone = isinstance(error, LeaseLostError | OSError) or isinstance(
                error.__cause__, OSError
            )
            if gone or client.status != "running":
                raise Unreachable(f"lost the scheduler: {printable(error)}") from None
            text = re.sub(r"see (status|jobs)\(\)", r"see 'dask gang \1'", printable(error))
            raise click.ClickException(text) from None

    def _address(self) -> str:
        if self.address is not None and self.scheduler_file is not None:
            raise click.UsageError("Give an address or --scheduler-file, not both.")
        if self.scheduler_file is not None:
            address = _read_address(self.scheduler_file)
        else:
            address = self.address or dask.config.get("scheduler-address", None)
        if not address:
            raise click.UsageError(
                "Give the scheduler's address, such as tcp://127.0.0.1:8786, or --scheduler-file."
            )
        if "://" not in address and (self.tls_ca_file or self.tls_cert):
            address = f"tls://{address}"
        try:
            if address.startswith(gateway.SCHEME):
                gateway.load(address)
            get_address_host_port(address)
        except (ValueError, NotImplementedError):
            raise click.UsageError(
                f"{address!r} is not a scheduler's address, such as tcp://127.0.0.1:8786."
            ) from None
        return address

    def _security(self, address: str) -> Security:
        """The TLS settings: from the options, or else from Gateway or ``distributed.comm.tls``."""
        files = {
            "tls_ca_file": self.tls_ca_file,
            "tls_client_cert": self.tls_cert,
            "tls_client_key": self.tls_key,
        }
        given: dict[str, Any] = {name: file for name, file in files.items() if file is not None}
        scheme = parse_address(address)[0]
        if address.startswith(gateway.SCHEME) and not given:
            try:
                return asyncio.run(gateway.security_of(address, self.seconds))
            except ConnectionError as error:
                raise Unreachable(str(error)) from None
        if given and scheme in ("tcp", "ws"):
            raise click.UsageError(f"The TLS options need a tls:// address, not {address!r}.")
        try:
            security = Security(**given)
            context = security.get_connection_args("client")["ssl_context"]
        except (OSError, ValueError) as error:
            raise click.UsageError(f"Cannot load the TLS files ({_TLS_OPTIONS}): {error}") from None
        if scheme in ("tls", "gateway") and context is None:
            raise click.UsageError(f"{address!r} needs {_TLS_OPTIONS}.")
        return security


def status(
    connection: Connection, as_json: bool, watch: bool, interval: str, limit: int | None
) -> None:
    pause = _seconds(interval, "--interval")
    if limit is None and not as_json:
        limit = model.ROWS
    silence_dask()
    is_terminal = sys.stdout.isatty()

    def show(answer: object) -> None:
        if as_json:
            return echo(to_json(answer, indent=None if watch else 2))
        report = model.status_report(msgspec.convert(answer, model.Status), limit)
        if watch:
            display = live.Screen(sys.stdout) if is_terminal else live.Display(sys.stdout)
            display.draw(replace(report, heading=time.strftime("%H:%M:%S  ") + report.heading))
        else:  # In a pipe, each row stays on one line, so that grep finds all of it.
            echo(report.text(shutil.get_terminal_size().columns if is_terminal else sys.maxsize))

    with connection.client() as client:
        if not watch:
            return show(connection.ask(client, GetStatus(limit)))
        with suppress(KeyboardInterrupt):
            while True:
                show(connection.ask(client, GetStatus(limit)))
                time.sleep(pause)


def release(connection: Connection, id: str) -> None:
    silence_dask()
    with connection.client() as client:
        connection.ask(client, ForceRelease(id))
        echo(f"Released {printable(id)}.")
        for row in msgspec.convert(connection.ask(client, GetStatus(0)), model.Status).draining:
            if row.lease == id:
                echo(f"{row.worker} is not free yet: {printable(row.reason)}")


def drain(connection: Connection, worker: str, wait: bool) -> None:
    silence_dask()
    with connection.client() as client:
        address, holders = connection.ask(client, Drain(worker))
        after = f" after {listing(holders, 5)}" if holders else ""
        echo(f"Draining {printable(address)}. It is retired{after or ' now'}.")
        while wait and address in client.nthreads():
            time.sleep(0.2)


def stacks(connection: Connection, gang: str) -> None:
    silence_dask()
    with connection.client() as client:
        for stack in connection.ask(client, GetStacks(gang)):
            echo(stack)


def demo(connection: Connection) -> None:
    try:
        from dask_gang._demo import run

        if connection == Connection(None, None, None, None, None, connection.timeout):
            run(None)
        else:
            with connection.client() as client:
                run(client)
    except (ImportError, GangError) as error:
        raise click.ClickException(str(error)) from None


async def _probe(address: str, security: Security, seconds: float) -> None:
    """Try a connection first: a client's timeout does not cover a handshake that never ends."""
    connecting = connect(address, timeout=seconds, **security.get_connection_args("client"))
    comm = await asyncio.wait_for(connecting, seconds + 2)
    await comm.close()


def echo(line: str) -> None:
    live.write(sys.stdout, line + "\n")


def silence_dask() -> None:
    """Turn off Dask's logs, which repeat with a traceback what the command reports in one line."""
    for name in ("distributed", "distributed.client", "tornado", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)


def _seconds(text: str, option: str) -> float:
    try:
        seconds = _arguments.duration(text, option)
    except ValueError:
        seconds = None
    if not seconds:
        raise click.UsageError(f"{option} must be a time above zero, such as 2s, not {text!r}.")
    return seconds


def _read_address(file: str) -> str:
    """Read a scheduler file's address. Dask's client would wait for ever if it is missing."""
    try:
        return str(json.loads(Path(file).read_bytes())["address"])
    except OSError as error:
        raise Unreachable(f"cannot read the scheduler file {file!r}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError):
        raise click.UsageError(
            f"{file!r} is not a scheduler file, as 'dask scheduler --scheduler-file' writes."
        ) from None


def _why_unreachable(address: str, error: BaseException) -> str:
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    text = f"cannot reach a scheduler at {printable(address)}"
    if tls := next((cause for cause in causes if isinstance(cause, ssl.SSLError)), None):
        return f"{text}: TLS failed ({tls}). Check {_TLS_OPTIONS}."
    try:
        # Dask tells only of its last attempt, which its own deadline may have cut short.
        socket.create_connection(get_address_host_port(address), timeout=2).close()
    except OSError as plain:
        return f"{text}: {printable(plain.strerror or plain)}. Is it running there?"
    if address.startswith(gateway.SCHEME):
        hint = "Is that the address of Gateway's proxy for schedulers?"
    elif address.startswith("tls://"):
        hint = f"Does it use TLS, and accept the certificate? Check {_TLS_OPTIONS}."
    else:
        hint = f"Is that the scheduler's own port? If it uses TLS, give tls:// and {_TLS_OPTIONS}."
    return f"{text}: {printable(error) or 'timed out'}. {hint}"
