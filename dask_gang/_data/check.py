"""Has the scheduler check the ``data`` of a gang that was reserved with `reserve`."""

from __future__ import annotations

from distributed import Client

from dask_gang._channel.client import channel_of
from dask_gang._data.messages import CheckData
from dask_gang._data.parts import Parts
from dask_gang._hosting.call import wait_for_inputs
from dask_gang._runtime.scope import current_block


async def check_data(client: Client, parts: Parts) -> None:
    """Raise `RowsError` if the collections may not be paired, or their categories differ.

    Call it in the gang's block.
    """
    if parts.tables:
        await wait_for_inputs(client, parts.futures, current_block.get().gang)
        await (await channel_of(client)).ask(CheckData(parts.keys, parts.tables))
