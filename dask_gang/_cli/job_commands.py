"""What ``dask gang jobs``, ``logs``, ``wait`` and ``cancel`` do."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click
from distributed import Client

from dask_gang._cli.commands import Connection, Unreachable, echo, silence_dask
from dask_gang._display import live
from dask_gang._display.report import Column, Report, Table
from dask_gang._jobs import messages
from dask_gang._jobs.record import CANCELLED_CODE, JobRecord
from dask_gang._jobs.remote import RemoteJob, watcher_of
from dask_gang._runtime import clients
from dask_gang._runtime.waiting import block
from dask_gang._text import age, clip, clip_name, clock, plural, printable
from dask_gang._views.scheduler.snapshot import to_json

_ROWS = 100


def jobs(connection: Connection, as_json: bool, limit: int | None) -> None:
    limit = _ROWS if limit is None and not as_json else limit
    rows: list[tuple[JobRecord, str | None]] = []
    with _connected(connection) as client:
        while (limit is None or len(rows) <= limit) and (
            page := connection.ask(
                client, messages.ListJobs(rows[-1][0].id if rows else None, True)
            )
        ):
            rows += [(JobRecord.unpack(fields), reason) for fields, reason in page]
    has_more, rows = limit is not None and len(rows) > limit, rows[:limit][::-1]
    if as_json:
        return echo(to_json([{**one.pack(), "reason": why} for one, why in rows], indent=2))
    records, now = [record for record, _ in rows], time.time()
    columns = [
        Column("id", [printable(one.id) for one in records], "id"),
        Column("name", [clip_name(one.name or "", 40) for one in records], "name"),
        Column("state", [one.state for one in records]),
        Column("kind", [one.kind if one.detached else "attached" for one in records]),
        Column("attempts", [str(len(one.attempts)) for one in records], "number"),
        Column("submitted", [clock(one.submitted) for one in records]),
        Column("for", [age((one.ended or now) - one.submitted) for one in records], "number"),
        Column("why", [_why(one, why) for one, why in rows], "sentence"),
    ]
    heading = f"The latest {len(rows)} jobs; see --limit" if has_more else plural(len(rows), "job")
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    echo(Report(heading, [Table(columns)] if rows else []).text(width))


def _why(record: JobRecord, waits_for: str | None) -> str:
    """Say in one line why a job has failed or waits.

    If the first line ends in a colon, a traceback follows, and its last line is added.
    """
    first, *rest = (record.error or waits_for or "").rstrip().split("\n")
    if rest and first.endswith(":"):
        return f"{clip(first, 300)} {clip(rest[-1].strip(), 200)}"
    return clip(first, 300)


def logs(connection: Connection, job: str, follow: bool) -> None:
    with _connected(connection) as client:
        id = connection.ask(client, messages.FindJob(job))["id"]
        offset, is_over = 0, False
        while not is_over:
            question = messages.ReadLog(id, offset, follow)
            data, offset, is_over = connection.ask(client, question, is_slow=True)
            live.write(sys.stdout, data.decode(errors="replace"))


def wait(connection: Connection, job: str) -> None:
    with _connected(connection) as client:
        question = messages.FindJob(connection.ask(client, messages.FindJob(job))["id"])
        watcher = watcher_of(client)
        handle = clients.call_sync(client, lambda: watcher.find(question))
        assert isinstance(handle, RemoteJob)
        block(handle.when_ended)
        record = JobRecord.unpack(connection.ask(client, question))
    if record.error is not None:
        how = "has failed" if record.state == "failed" else "was cancelled"
        lines = "\n".join(map(printable, record.error.splitlines()))
        click.echo(f"{record.id} {how}: {lines}", err=True)
    if record.exit_code is None:
        raise Unreachable(f"lost the scheduler before {record.id} had ended")
    sys.exit(record.exit_code)


def cancel(connection: Connection, job: str) -> None:
    with _connected(connection) as client:
        record = JobRecord.unpack(connection.ask(client, messages.StopJob(job), is_slow=True))
    if record.state != "cancelled":
        raise click.ClickException(f"{record.id} has ended already: it is {record.state}.")
    echo(f"Cancelled {record.id}.")


@contextmanager
def _connected(connection: Connection) -> Iterator[Client]:
    """Connect a client for a block, in which Ctrl-C ends the command and leaves the job alone."""
    silence_dask()
    try:
        with connection.client() as client:
            yield client
    except KeyboardInterrupt:
        sys.exit(CANCELLED_CODE)
