"""Sets ``torch.distributed`` up for the ranks of a run, and takes it down again."""

from __future__ import annotations

import gc
import os
import socket
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, Protocol

import psutil
from distributed import Worker
from distributed.comm import get_address_host

from dask_gang._errors import GangError
from dask_gang._runtime.loops import Callback


class GroupHost(Protocol):
    """The part of a rank's host (`_gangs.worker.host`) that the trainers' groups need."""

    index: int
    members: Sequence[str]
    worker: Worker
    cleanups: list[Callback]
    on_interrupt: Callback | None
    old_groups: list[Any]

    def check(self) -> None: ...
    def clean_up(self) -> None: ...
    def meet(self, call: str, value: Any) -> Sequence[Any]: ...
    def torchrun_variables(self) -> AbstractContextManager[None]: ...
    def leave_torch(self) -> bool: ...


#: Torch has one default group in a process.
_in_use = threading.Lock()


@contextmanager
def torch_group(link: GroupHost, backend: str, options: dict[str, Any]) -> Iterator[Any]:
    try:
        import torch.distributed as dist

        # DDP imports this, and its default arguments would keep the present group and its sockets.
        import torch.distributed.nn.functional  # noqa: F401
    except ImportError as error:
        raise ImportError(
            f"torch_group needs PyTorch on worker {link.worker.address}: pip install torch"
        ) from error

    def tear_down() -> None:
        try:
            _destroy_group(link)
        finally:
            _in_use.release()

    def tear_down_after_error() -> None:
        tear_down()
        # Peers wake when the sockets close, which a model in a reference cycle prevents.
        _collect(link)

    link.clean_up()  # An earlier block of this rank may have ended with an error.
    if dist.is_initialized() or not _in_use.acquire(blocking=False):
        raise GangError(
            f"the process of worker {link.worker.address} already has a torch process group. "
            'Each rank needs a process of its own, as with isolation="process".'
        )
    # After an error the group stays up until the error is reported. Otherwise the peers' broken
    # connections could be reported first, and hide the cause.
    link.cleanups.append(tear_down_after_error)
    # Torch names a group's keys in the store by this count, which a failed start leaves raised.
    dist.distributed_c10d._world.group_count = 0
    with link.torchrun_variables():
        _start_group(dist, link, backend, options)
        yield dist.group.WORLD
    # A peer may still be reading what this rank has sent. But one that waits for more must wake.
    if is_early := not link.leave_torch():
        link.cleanups.append(partial(_collect, link))
    link.cleanups.remove(tear_down_after_error)
    tear_down()
    if is_early:  # The sockets must close with the model, and gloo's threads have long been idle.
        link.old_groups.clear()


def _start_group(dist: Any, link: GroupHost, backend: str, options: dict[str, Any]) -> None:
    if "nccl" in str(backend).lower() and dist.is_nccl_available():
        sys.modules["torch"].cuda.set_device(int(os.environ["LOCAL_RANK"]))
    store = _store(dist, link)
    # Torch passes its timeout only to a store that it has made itself.
    store.set_timeout(options.get("timeout") or dist.default_pg_timeout)
    size = len(link.members)
    # If a peer fails to start, this rank would wait for it in the store until torch's timeout.
    link.on_interrupt = partial(_hang_up, store.port)
    try:
        link.check()
        dist.init_process_group(backend, store=store, rank=link.index, world_size=size, **options)
    finally:
        link.on_interrupt = None


@contextmanager
def ending_own_group_after_error(link: GroupHost) -> Iterator[None]:
    """Destroy a group that a failed run has made itself, since it may be in mid-collective."""
    had_group = _has_group()
    try:
        yield
    except BaseException:
        if not had_group and _has_group():
            link.cleanups[:0] = partial(_collect, link), partial(_destroy_group, link)
        raise


def _has_group() -> bool:
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and dist.is_initialized()


def _destroy_group(link: GroupHost) -> None:
    if _has_group():
        dist = sys.modules["torch.distributed"]
        link.old_groups.extend(dist.distributed_c10d._world.pg_map)
        dist.destroy_process_group()
    if state := sys.modules.get("accelerate.state"):
        # Accelerate would keep this group's rank and size for the next one.
        state.AcceleratorState._reset_state(reset_partial_state=True)
    _drop_unused_groups(link)


def drop_old_groups(link: GroupHost) -> None:
    """At the end of a run, free the models that are garbage, and only then their groups."""
    _drop_unused_groups(link)
    if link.old_groups:
        gc.collect()
    link.old_groups.clear()


def _collect(link: GroupHost) -> None:
    gc.collect()
    _drop_unused_groups(link)


def _drop_unused_groups(link: GroupHost) -> None:
    """Keep only those destroyed groups that something else, such as a DDP model, still refers to.

    A group's last owner waits for gloo's threads, which may need the GIL to free their last work.
    The group's Python object releases the GIL for that wait, but a DDP model does not, and so can
    freeze the whole process. Therefore the host outlasts the models, up to the end of its run.
    """
    groups = weakref.WeakSet(link.old_groups)
    link.old_groups.clear()
    link.old_groups.extend(groups)


def _hang_up(port: int) -> None:
    """Shut this process's connection to the store down, which wakes the thread that reads it."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr and connection.raddr.port == port:
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)


def _store(dist: Any, link: GroupHost) -> Any:
    """The group's ``TCPStore``. Rank 0 binds its port first, so no other gang can take that."""
    host = get_address_host(link.members[0]).strip("[]")
    if link.index != 0:
        port = link.meet("torch_group()", None)[0]
        return dist.TCPStore(host, port, is_master=False)
    own = link.worker.ip.strip("[]")
    family = socket.AF_INET6 if ":" in own else socket.AF_INET
    listener = socket.create_server((own, 0), family=family)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        own, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    link.meet("torch_group()", port)
    return store
