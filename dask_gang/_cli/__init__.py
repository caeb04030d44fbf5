"""The arguments and help of ``dask gang``.

Every ``dask`` command imports this module, so `commands` is imported only when one of ours runs.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import click

_FILE = click.Path(exists=True, dir_okay=False)
_EXIT_CODES = "Exits with 0 if done, 1 if refused, 2 on bad usage, 3 if no scheduler answers."


def _connection_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option("--scheduler-file", metavar="FILE", help="Read the address from this file."),
        click.option("--tls-ca-file", type=_FILE, help="The CA's certificate, in PEM format."),
        click.option("--tls-cert", type=_FILE, help="This client's certificate, in PEM format."),
        click.option("--tls-key", type=_FILE, help="Its private key, unless it is in that file."),
        click.option(
            "--timeout",
            default="10s",
            metavar="TIME",
            show_default=True,
            help="How long the scheduler may take to answer.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _connection(arguments: tuple[str, ...], what: str, options: dict[str, str]) -> Any:
    """The `Connection` of a command whose arguments are an optional address and one ``what``."""
    if not 1 <= len(arguments) <= 2 or "://" in arguments[-1]:
        raise click.UsageError(f"Give the scheduler's ADDRESS and one {what}.")
    from dask_gang._cli import commands

    return commands.Connection(arguments[0] if len(arguments) == 2 else None, **options)


@click.group()
def gang() -> None:
    """See and release the locks and gangs of a cluster, and run and follow jobs."""


@gang.command(epilog=_EXIT_CODES)
@click.argument("address", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, one line a time.")
@click.option("--watch", is_flag=True, help="Keep showing it until Ctrl-C.")
@click.option(
    "--interval", default="1s", metavar="TIME", show_default=True, help="How often to --watch."
)
@click.option(
    "--limit",
    type=click.IntRange(min=0),
    metavar="ROWS",
    help="The most rows of a table.  [default: 100; with --json, all]",
)
@_connection_options
def status(as_json: bool, watch: bool, interval: str, limit: int | None, **options: str) -> None:
    """Show who holds what, and who waits and why.

    ADDRESS is the scheduler's. It may also come from DASK_SCHEDULER_ADDRESS.
    """
    from dask_gang._cli import commands

    commands.status(commands.Connection(**options), as_json, watch, interval, limit)


@gang.command(epilog=_EXIT_CODES)
@click.argument("arguments", nargs=-1, metavar="[ADDRESS] ID")
@_connection_options
def release(arguments: tuple[str, ...], **options: str) -> None:
    """End the lease or request with this ID.

    The ID is the one that 'dask gang status' lists. Its owner gets a LeaseLostError.
    """
    connection = _connection(arguments, "ID", options)
    from dask_gang._cli import commands

    commands.release(connection, arguments[-1])


@gang.command(epilog=_EXIT_CODES)
@click.argument("arguments", nargs=-1, metavar="[ADDRESS] WORKER")
@click.option("--wait", is_flag=True, help="Return only when the worker is gone.")
@_connection_options
def drain(arguments: tuple[str, ...], wait: bool, **options: str) -> None:
    """Grant a worker no more, and retire it when its gangs have ended.

    WORKER is its name or its address.
    """
    if not 1 <= len(arguments) <= 2:
        raise click.UsageError("Give the scheduler's ADDRESS and one WORKER.")
    from dask_gang._cli import commands

    connection = commands.Connection(arguments[0] if len(arguments) == 2 else None, **options)
    commands.drain(connection, arguments[-1], wait)


@gang.command(epilog=_EXIT_CODES)
@click.argument("arguments", nargs=-1, metavar="[ADDRESS] GANG")
@_connection_options
def stacks(arguments: tuple[str, ...], **options: str) -> None:
    """Show where each rank of a gang is.

    GANG is its name, or the ID that 'dask gang status' lists.
    """
    connection = _connection(arguments, "GANG", options)
    from dask_gang._cli import commands

    commands.stacks(connection, arguments[-1])


@gang.command(epilog=_EXIT_CODES)
@click.argument("address", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
@click.option(
    "--limit",
    type=click.IntRange(min=0),
    metavar="JOBS",
    help="Only the latest so many.  [default: 100; with --json, all]",
)
@_connection_options
def jobs(as_json: bool, limit: int | None, **options: str) -> None:
    """List the jobs, present and past."""
    from dask_gang._cli import commands, job_commands

    job_commands.jobs(commands.Connection(**options), as_json, limit)


@gang.command(epilog=_EXIT_CODES)
@click.argument("arguments", nargs=-1, metavar="[ADDRESS] JOB")
@click.option("--follow", "-f", is_flag=True, help="Go on until the job has ended.")
@_connection_options
def logs(arguments: tuple[str, ...], follow: bool, **options: str) -> None:
    """Print the output of a job.

    JOB is its ID, or a name, which stands for the latest job of that name.
    """
    connection = _connection(arguments, "JOB", options)
    from dask_gang._cli import job_commands

    job_commands.logs(connection, arguments[-1], follow)


@gang.command(
    epilog="Exits with 0 if the job is done, with the code of its process that failed or else 1, "
    "and with 130 if it was cancelled. Otherwise with 1 if there is no such job, 2 on bad usage, 3 "
    "if no scheduler answers."
)
@click.argument("arguments", nargs=-1, metavar="[ADDRESS] JOB")
@_connection_options
def wait(arguments: tuple[str, ...], **options: str) -> None:
    """Wait until a job has ended. Ctrl-C leaves it running."""
    connection = _connection(arguments, "JOB", options)
    from dask_gang._cli import job_commands

    job_commands.wait(connection, arguments[-1])


@gang.command(epilog=_EXIT_CODES)
@click.argument("arguments", nargs=-1, metavar="[ADDRESS] JOB")
@_connection_options
def cancel(arguments: tuple[str, ...], **options: str) -> None:
    """Cancel a job."""
    connection = _connection(arguments, "JOB", options)
    from dask_gang._cli import job_commands

    job_commands.cancel(connection, arguments[-1])


@gang.command(
    "check",
    epilog="Exits with 0 if all works, 1 on a fault, 2 on bad usage, 3 if no scheduler answers.",
)
@click.argument("address", required=False)
@_connection_options
def check_cluster(**options: str) -> None:
    """Tell what will not work on a cluster.

    It checks the versions, the package, process isolation, and the connections between workers.
    """
    from dask_gang._cli import check, commands

    check.check(commands.Connection(**options))


class _WithGangOptions(click.Command):
    """A command with a flag for each option of a gang, which it imports only when it is used."""

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        from dask_gang._cli.gang_options import FLAGS

        return [*FLAGS, *super().get_params(ctx)]


@gang.command(
    cls=_WithGangOptions,
    epilog="Exits with the code of the first rank to fail, or 128 plus the number of the signal "
    "that killed it or this command, and with 130 after Ctrl-C. Otherwise with 0 if done, 1 if "
    "refused, 2 on bad usage, 3 if no scheduler answers.",
)
@click.argument("arguments", nargs=-1, metavar="[ADDRESS] -- COMMAND...")
@click.option("--cwd", metavar="DIRECTORY", help="Where to run.  [default: here, if they have it]")
@click.option(
    "--retries", type=click.IntRange(min=0), default=0, help="How often to start it again."
)
@click.option("--path", metavar="FOLDER", help="Keep its checkpoints here, and go on from them.")
@click.option(
    "--resume", is_flag=True, help="Go on from --path even if its command or code differs."
)
@click.option("--detach", is_flag=True, help="Print the job's ID, and leave it to the scheduler.")
@click.option("--driver", is_flag=True, help="Detach COMMAND as one client of the cluster.")
@_connection_options
def run(arguments: tuple[str, ...], **options: Any) -> None:
    """Reserve workers and run COMMAND once for each rank, as torchrun would.

    \b
    dask gang run tcp://scheduler:8786 --size 4 -- python train.py --epochs 3
    """
    has_address = bool(arguments and re.fullmatch(r"\w+://.*|[^/\s]+:\d+", arguments[0]))
    if not (command := arguments[has_address:]):
        raise click.UsageError("Give a COMMAND after --, such as: -- python train.py")
    from dask_gang._cli import commands, gang_options, launching

    spec = gang_options.take(options)
    manner = launching.Manner(*map(options.pop, launching.Manner._fields))
    connection = commands.Connection(arguments[0] if has_address else None, **options)
    launching.run(connection, command, manner, spec)


@gang.command(epilog=_EXIT_CODES)
@click.option("--address", metavar="ADDRESS", help="Use this scheduler, not a local cluster.")
@_connection_options
def demo(**options: str) -> None:
    """Run a short tour of dask-gang."""
    from dask_gang._cli import commands

    commands.demo(commands.Connection(**options))
