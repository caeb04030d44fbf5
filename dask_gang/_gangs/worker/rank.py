"""`Rank`: what the function of ``gang.run`` gets."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from dask_gang import _arguments
from dask_gang._channel.messages import Problem
from dask_gang._errors import GangError
from dask_gang._gangs.worker import collectives
from dask_gang._gangs.worker.peers import Peers
from dask_gang._gangs.worker.reduction import OPS
from dask_gang._reports.worker import RankSender
from dask_gang._trainers import jax, torch
from dask_gang._trainers.xgboost_group import xgboost_group


class RankLink(torch.GroupHost, Protocol):
    """What a rank needs of its host."""

    peers: Peers
    problem: Problem | None
    reports: RankSender
    preempted: bool

    def check(self) -> None: ...
    def local_index(self) -> int: ...
    def in_process(self) -> bool: ...
    def units(self) -> dict[str, list[int]]: ...
    def shares_its_process(self) -> bool: ...


class Rank:
    """One member's part in a `Gang.run`.

    Every rank must call the same collectives in the same order. A collective raises `GangError`
    as soon as the run has failed or been cancelled.

    Attributes
    ----------
    index
        Its position in ``gang.workers``, or among all ranks with ``ranks_per_worker``.
    local_index
        The index of its own GPU, which is ``LOCAL_RANK``. Without GPUs, its position on its host.
    size
        The number of ranks.
    attempt
        0, and one more each time that `submit_gang` starts the ranks again.
    parts
        Its own partitions of the gang's data. With several collections, a tuple for each.
    datasets
        The same for each ``name`` that was given to `Gang.distribute`.
    state
        A dict that lasts from one run to the next in a gang, such as for a model and its optimiser.
        If one rank's process dies or has to be stopped, all states are emptied. So build them anew
        after a run that has failed. After a death between two runs, the next raises `GangError`.

    Notes
    -----
    Collectives go from rank to rank through the workers' own ports, with their TLS, on connections
    that last as long as the gang. In `allreduce` of large arrays and in a large `broadcast`, a rank
    sends at most twice the value, however large the gang is.
    """

    def __init__(
        self,
        link: RankLink,
        attempt: int,
        parts: list[Any],
        datasets: dict[str, list[Any]],
        state: dict[Any, Any],
    ) -> None:
        self.index = link.index
        self.size = len(link.members)
        self.attempt = attempt
        self.state = state
        self.parts = parts
        self.datasets = datasets
        self._link = link
        self._one_at_a_time = threading.Lock()

    @property
    def local_index(self) -> int:
        return self._link.local_index()

    @property
    def cancelled(self) -> bool:
        """Whether the run has failed or been cancelled. A long loop should then return."""
        return self._link.problem is not None

    @property
    def preempted(self) -> bool:
        """Whether the gang has to give way soon. Now is the time to report a checkpoint.

        The ranks hear of it at slightly different times, and it turns false again if the more
        urgent request is withdrawn.
        """
        return self._link.preempted

    @property
    def units(self) -> dict[str, list[int]]:
        """The indexes of the worker's GPUs, and other countable resources, that the gang has.

        A whole number of a resource, up to 64, is that many units. An amount below one lies within
        one unit.
        """
        return self._link.units()

    @property
    def checkpoint(self) -> Any:
        """The latest committed checkpoint, or None at first.

        One that a single rank gave goes to all, and of several each rank gets its own. On a gang of
        another size the latter raises `CheckpointError`. `Folder`s come back as one, at any size.
        It is the one from which the attempt started, until this rank gives one itself.
        """
        return self._link.reports.checkpoint()

    @property
    def checkpoints(self) -> list[Any]:
        """What each rank gave at that step, in rank order, to reshard it. Empty at first."""
        checkpoints: list[Any] = self._link.reports.checkpoint(every=True)
        return checkpoints

    def report(
        self, metrics: Mapping[str, Any], checkpoint: Any = None, *, wait: bool = True
    ) -> None:
        """Tell the owner how the run goes. It is no collective, and raises if the run has ended.

        Parameters
        ----------
        metrics
            Those of rank 0 go to ``on_report`` and to the job's ``reports``.
        checkpoint
            Anything that pickles, or a `Folder`. It is stored when the call returns, and counts
            once every rank has given its own or has gone by without one.
        wait
            With False, return as soon as there is a copy, and store that in the background. If that
            fails, the next report or the rank's end raises.

        Notes
        -----
        Scalars of NumPy and PyTorch become Python's own. Rank 0 waits for the owner after each 1
        MiB of reports. With ``wait=False``, the next checkpoint and the rank's end wait for the
        copy to be stored.

        The n-th reports of all ranks are one step, and a report with a checkpoint waits up to a
        second for the others' part of it. Ranks that report at different rates are matched by their
        collectives, those of `Rank` and of PyTorch, and where that cannot be done this raises. If a
        rank other than 0 gives the checkpoints and reports less often than rank 0, a retry drops
        too many reports.

        A step is dropped with a warning if fewer ranks give than at the step before, if one could
        not write its piece, or if it is the first and a rank had not yet seen `preempted`. Fewer
        ranks do count once they give twice in a row, and so does one rank's last checkpoint if all
        make that report. Once a rank that gives has returned, the others' further checkpoints are
        dropped. A rank that shows neither a report nor a collective is presumed to give nothing,
        from the second checkpoint on. A checkpoint from an attempt that has ended is refused.

        It raises `CheckpointError`, and the previous checkpoint is kept, if the disk is full or the
        store does not answer. It also does if a later run has opened the same URL on an object
        store, which has no locks; that run goes on.
        """
        self._link.check()
        self._link.reports.report(metrics, checkpoint, wait)

    def barrier(self) -> None:
        """Wait until every rank has called it."""
        with self._one_at_a_time:
            collectives.barrier(self._link.peers)

    def broadcast(self, value: Any = None, root: int = 0) -> Any:
        """Return the ``value`` of rank ``root``."""
        root = _arguments.whole_number(root, "root", minimum=0)
        if root >= self.size:
            raise ValueError(f"root is {root}, but the ranks are 0 to {self.size - 1}")
        with self._one_at_a_time:
            return collectives.broadcast(self._link.peers, value, root)

    def allgather(self, value: Any) -> list[Any]:
        """Return every rank's ``value``, in rank order."""
        with self._one_at_a_time:
            return collectives.allgather(self._link.peers, value)

    def allreduce(self, value: Any, op: str | Callable[[Any, Any], Any] = "sum") -> Any:
        """Combine every rank's ``value``, and give all of them the result.

        "sum", "mean", "prod", "min" and "max" work element by element on arrays, lists, tuples and
        dicts, as NumPy's do. Shapes that differ are a ``ValueError``. ``op`` may also be a function
        of two values, which gets them whole.

        Tensors work as arrays do. A NaN on any rank is the result, booleans are counted, and small
        integers are widened. Keys or labels that differ are a ``ValueError`` too, but a number goes
        with any array.
        """
        if not callable(op) and (not isinstance(op, str) or op not in OPS):
            raise ValueError(f"op must be a function or one of {list(OPS)}, not {op!r}")
        with self._one_at_a_time:
            return collectives.allreduce(self._link.peers, value, op)

    def torch_group(self, backend: str = "gloo", **options: Any) -> AbstractContextManager[Any]:
        """Make the ranks the default process group of ``torch.distributed`` within a block.

        ``options``, such as ``timeout``, go to ``init_process_group``. The block has torchrun's
        variables and, with NCCL, the rank's own GPU as its device.

        It needs a process for each rank, be that the worker's or a child. A rank that leaves the
        block while its peers wait in one of torch's collectives fails the run after 5 s. The store
        and gloo's connections are PyTorch's own, which the cluster's TLS does not cover.

        A rank in a child always has torchrun's variables. One on a thread has them only within the
        block, where the worker's other threads see them too, but not the children that it starts.

        - ``RANK``, ``WORLD_SIZE``, ``LOCAL_WORLD_SIZE``, ``GROUP_*`` and ``ROLE_*``, for which a
          host is a group.
        - ``MASTER_ADDR``, ``MASTER_PORT`` and ``TORCHELASTIC_RUN_ID``. Each run has a new port, on
          which the store listens only at its worker's address.
        - ``TORCHELASTIC_RESTART_COUNT`` and ``TORCHELASTIC_MAX_RESTARTS``, which are `attempt` and
          the job's ``retries``.
        - ``LOCAL_RANK``, which is `local_index`. If the workers of a host see different GPUs, their
          ranks get one ``CUDA_VISIBLE_DEVICES`` with the own device of each in rank order, and any
          further ones after those. Ranks that share a device have the same index.

        These are set unless the worker or ``env`` has them:

        - ``GLOO_SOCKET_IFNAME`` and ``NCCL_SOCKET_IFNAME``, to the interface of the worker's
          address.
        - ``OMP_NUM_THREADS``, to 1 if the host has several ranks. Libraries other than PyTorch that
          a template has loaded follow only ``env``.
        - ``ACCELERATE_USE_CPU``, if there are several ranks and no GPU.
        """
        if self._link.shares_its_process():
            raise GangError(
                'torch_group() in a gang with uses= needs isolation="process": torch has one '
                "default group in a process, and this one may have other gangs' ranks."
            )
        return torch.torch_group(self._link, backend, options)

    def jax_group(self, **options: Any) -> AbstractContextManager[None]:
        """Make the ranks the processes of one JAX system. Enter it before any work with JAX.

        ``options`` go to ``jax.distributed.initialize``, the first time in a gang.

        It needs ``isolation="process"``, and the system lasts as long as the gang's processes.
        Where a host has several ranks, each gets its own GPU.
        """
        if not self._link.in_process():
            raise GangError(
                'jax_group() needs isolation="process": JAX can join a system once in a process, '
                "and ends the process when it loses that system."
            )
        return jax.jax_group(self._link, options)

    def xgboost_group(self) -> AbstractContextManager[None]:
        """Make the ranks XGBoost's workers within a block, as `dask_gang.xgboost.communicator`."""
        return xgboost_group(self._link)

    def __repr__(self) -> str:
        return f"<Rank {self.index} of {self.size} on {self._link.members[self.index]}>"
