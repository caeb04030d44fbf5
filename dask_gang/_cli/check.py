"""``dask gang check``: what will not work on a cluster.

The check sends the cluster no bytecode, so it can be run from any version of Python. It reserves
nothing, so it does not wait for gangs. Every step has a time limit, and together those are under a
minute.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import click
from distributed import Client
from distributed.versions import get_versions

from dask_gang._channel.client import channel_of
from dask_gang._cli.commands import Connection, Unreachable, echo, silence_dask
from dask_gang._dask.client import scheduler_of
from dask_gang._errors import GangError
from dask_gang._hosting.actor import Actor
from dask_gang._runtime import clients
from dask_gang._text import listing, plural, printable
from dask_gang._trainers.ports import Probe, ProbeWorkers
from dask_gang._views.messages import GetFitness

#: The seconds for each stage: listing the workers; versions and the package; processes and ports.
_LISTING, _ASKING, _TRYING = 5, 18, 20
#: Each worker connects to this many others at most.
_PARTNERS = 32
_PACKAGES = ("python", "dask", "distributed")
_SILENT = "does not answer: it is frozen, busy or out of reach"


class Finding(NamedTuple):
    subject: str
    #: What was found if all is well.
    summary: str
    faults: list[str]


def check(connection: Connection) -> None:
    silence_dask()
    with connection.client() as client:
        try:
            findings = clients.call_sync(client, partial(_examine, client))
        except (OSError, asyncio.TimeoutError) as error:
            raise Unreachable(f"lost the scheduler: {printable(error) or 'timed out'}") from None
    for subject, summary, faults in findings:
        for text in faults or [summary]:
            echo(f"{'FAULT' if faults else 'ok':<5}  {subject}: {printable(text)}")
    if count := sum(len(finding.faults) for finding in findings):
        raise click.ClickException(f"found {plural(count, 'fault')}")


def compare_versions(versions: Mapping[str, Mapping[str, str | None]]) -> Finding:
    """Compare the processes' packages. ``versions`` is keyed by names such as "the scheduler"."""
    same, faults = [], []
    for package in _PACKAGES:
        groups: dict[str, list[str]] = {}
        for process, packages in versions.items():
            version = str(packages.get(package))
            version = ".".join(version.split(".")[:2]) if package == "python" else version
            groups.setdefault(version, []).append(process)
        name = "Python" if package == "python" else package
        same.append(f"{name} {next(iter(groups))}")
        if len(groups) > 1:
            places = [f"{version} on {listing(where, 3)}" for version, where in groups.items()]
            faults.append(f"{name} is {'; '.join(places)}. They must be the same.")
    return Finding("versions", ", ".join(same), faults)


async def _examine(client: Client) -> list[Finding]:
    workers = list(await asyncio.wait_for(scheduler_of(client).ncores(), _LISTING))
    versions, (package, fit) = await asyncio.gather(_versions(client, workers), _package(client))
    if not workers:
        return [versions, package, Finding("workers", "", ["there is none, so none was checked"])]
    if not fit:
        unchecked = ["not checked, because no worker has the plugin"]
        return [versions, package, Finding("process isolation and ports", "", unchecked)]
    tried = _isolation(client, fit), _ports(client, True), _ports(client, False)
    return [versions, package, *await asyncio.gather(*tried)]


async def _within(seconds: float, step: Awaitable[Any]) -> Any:
    """The step's result, or else the exception that says why there is none."""
    try:
        return await asyncio.wait_for(step, seconds)
    except asyncio.TimeoutError:
        return GangError(f"no answer within {seconds} s")
    except Exception as error:
        return error


async def _versions(client: Client, workers: Collection[str]) -> Finding:
    scheduler = scheduler_of(client)

    async def of_worker(address: str) -> Any:
        return (await scheduler.broadcast(msg={"op": "versions"}, workers=[address]))[address]

    asked = {"the scheduler": scheduler.versions()} | {f"worker {a}": of_worker(a) for a in workers}
    answers = await asyncio.gather(*(_within(_ASKING, step) for step in asked.values()))
    told = {"this client": get_versions(), **dict(zip(asked, answers, strict=True))}
    known = {name: one["packages"] for name, one in told.items() if isinstance(one, dict)}
    finding = compare_versions(known)
    if silent := [name for name in told if name not in known]:
        finding.faults.append(f"{listing(silent)} {_SILENT}")
    return finding


async def _package(client: Client) -> tuple[Finding, list[str]]:
    """Register the plugin, and return the workers that have set it up."""
    fit: list[str] = []
    silent: list[str] = []
    unfit: dict[str, str] = {}

    async def roll_out() -> None:
        channel = await channel_of(client)
        while True:
            fit[:], problems, silent[:] = await channel.ask(GetFitness())
            unfit.update(problems)
            if not silent:
                return
            await asyncio.sleep(0.1)

    error = await _within(_ASKING, roll_out())
    faults = list(unfit.values())
    if len(faults) > 5:
        faults[5:] = [f"and {plural(len(faults) - 5, 'more worker')} cannot set the plugin up"]
    if silent:
        faults.append(f"worker {listing(silent)} {_SILENT}")
    elif error is not None:
        faults.append(str(error))
    summary = f"dask-gang works on the scheduler and on {plural(len(fit), 'worker')}"
    return Finding("package", summary, faults), fit


async def _isolation(client: Client, workers: list[str]) -> Finding:
    async def start(address: str) -> None:
        label = "the process of 'dask gang check'"
        actor = await Actor.create(client, address, os.getpid, label=label, isolation="process")
        actor.abandon()

    errors = await asyncio.gather(*(_within(_TRYING, start(address)) for address in workers))
    failed: dict[str, list[str]] = {}
    for address, error in zip(workers, errors, strict=True):
        if error is not None:
            failed.setdefault(str(error).replace(address, "there"), []).append(address)
    faults = [
        f'isolation="process", programs and drivers will fail on {listing(where)}: {why}'
        for why, where in failed.items()
    ]
    summary = f"a process has started on {plural(len(workers), 'worker')}"
    return Finding("process isolation", summary, faults)


async def _ports(client: Client, on_dask_ports: bool) -> Finding:
    subject = "Dask's ports" if on_dask_ports else "other ports"

    async def probe() -> object:
        return await (await channel_of(client)).ask(ProbeWorkers(_PARTNERS, on_dask_ports))

    answer = await _within(_TRYING, probe())
    if isinstance(answer, Exception):
        return Finding(subject, "", [f"not checked: {answer}"])
    probes = [Probe(*fields) for fields in answer]
    faults = []
    if closed := [f"{p.source} cannot reach {p.target} ({p.problem})" for p in probes if p.problem]:
        needing = (
            "Dask's own transfers and the ranks' collectives"
            if on_dask_ports
            else "XGBoost, LightGBM, PyTorch and JAX"
        )
        faults.append(
            f"{needing} will not work across workers. "
            f"{len(closed)} of {len(probes)} connections failed: {listing(closed, 3)}"
        )
    if untried := sum(probe.problem is None for probe in probes):
        faults.append(f"{plural(untried, 'connection')} not checked, since a worker {_SILENT}")
    summary = f"{plural(len(probes), 'connection')} between workers made"
    return Finding(subject, summary if probes else "no two workers need any", faults)
