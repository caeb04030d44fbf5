"""`reserve`."""

from __future__ import annotations

from typing import Any

from distributed import Client
from typing_extensions import Unpack

from dask_gang._data.parts import Parts, parts_of
from dask_gang._gangs.client.gang import Gang
from dask_gang._reports.callbacks import Callbacks, OnReport
from dask_gang._runtime import clients
from dask_gang._spec import GangOptions, check_spec, shows_options


@shows_options(GangOptions)
def reserve(
    size: int | None = None,
    *,
    data: Any = None,
    on_report: OnReport | None = None,
    client: Client | None = None,
    **options: Unpack[GangOptions],
) -> Gang:
    """Describe a set of workers, which ``with`` or `Gang.acquire` then takes all at once.

    With none of ``size``, ``workers`` and ``data``, it is all present workers.

    Parameters
    ----------
    size
        Any this many workers.
    data
        The workers that hold this persisted collection, these futures, or this tuple of
        collections; with ``size``, they are preferred. Ranks get it as ``rank.parts``.
    on_report
        A function that gets each `Rank.report` of rank 0, in order and on a thread of its own.
    client
        By default the current client.
    **options
        The [options of a gang](gangs.md#options).

    Examples
    --------
    >>> with reserve(2) as gang:  # doctest: +SKIP
    ...     DaskXGBRegressor().fit(*gang.distribute(X, y))
    """
    return Gang(
        check_spec({"size": size, **options}),
        Parts() if data is None else parts_of(data),
        clients.check_client(client),
        None if on_report is None else Callbacks(on_report),
    )
