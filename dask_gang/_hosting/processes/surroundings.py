"""What a child gets from its job: a log, and its copy of a ``working_dir``."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from dask_gang._channel.worker import Agent
from dask_gang._code.messages import Code
from dask_gang._code.worker import Copy
from dask_gang._hosting.processes import messages
from dask_gang._hosting.processes.process import Process
from dask_gang._logs.writer import LogWriter
from dask_gang._values import payload

logger = logging.getLogger("dask_gang")


def provide(
    agent: Agent, process: Process, spec: messages.Isolate, tell: Callable[[list[str], bool], None]
) -> asyncio.Task[None]:
    """On the worker: give a new child its job's log and its ``working_dir``.

    ``tell(lines, is_stderr)`` shows lines to the owner. The returned task is done when the process
    is gone, and the owner has been told of any files that it left.
    """
    if spec.job is not None:
        process.output.log = LogWriter(agent, spec.job, spec.mark)
    if spec.code is None:
        process.pipe.send(messages.Enter(spec.job, None))
        return process.gone
    return agent.background.start(_lend(agent, process, spec, Copy(agent, Code(*spec.code)), tell))


async def _lend(
    agent: Agent,
    process: Process,
    spec: messages.Isolate,
    copy: Copy,
    tell: Callable[[list[str], bool], None],
) -> None:
    agent.stream.send(messages.FetchesCode(spec.id, True))
    getting = asyncio.ensure_future(copy.get())
    try:
        await asyncio.wait([getting, process.gone], return_when=asyncio.FIRST_COMPLETED)
        agent.stream.send(messages.FetchesCode(spec.id, False))
        if getting.done() and (error := getting.exception()):
            why = payload.describe_error(error)
            process.killed_for = f"its working_dir could not be copied to the worker: {why}"
            process.kill()
        elif getting.done():
            process.pipe.send(messages.Enter(spec.job, str(copy.folder)))
        await asyncio.wait([process.gone])
    finally:
        getting.cancel()
        await asyncio.wait([getting])
        with suppress(OSError):  # A later sweep tries again.
            if await asyncio.to_thread(copy.release):
                text = (
                    f"The files that were written into working_dir are in {copy.folder} on the "
                    f"host of {agent.worker.address}."
                )
                logger.warning("%s", text)
                tell([text], True)
                if (log := process.output.log) is not None:
                    log.write(f"{text}\n", True)
                    log.end()
