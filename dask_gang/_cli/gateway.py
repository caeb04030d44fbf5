"""Gets the certificate of a Dask Gateway cluster, as Gateway's own client does."""

from __future__ import annotations

import asyncio
from urllib.parse import urlparse

import click
from distributed import Security

from dask_gang._text import printable

SCHEME = "gateway://"


def load(address: str) -> None:
    """Check the address, and import ``dask_gateway``, which registers the scheme with Dask."""
    if not urlparse(address).path.strip("/"):
        raise click.UsageError(
            f"{address!r} names no cluster. Give the cluster's scheduler_address, "
            "which is gateway://HOST:PORT/NAME."
        )
    try:
        import dask_gateway  # noqa: F401
    except ImportError:
        raise click.UsageError(f"{address!r} needs: pip install dask-gateway") from None


async def security_of(address: str, seconds: float) -> Security:
    """Get the cluster's TLS credentials from Gateway's server, or raise ``ConnectionError``."""
    from dask_gateway import Gateway

    try:
        gateway = Gateway(asynchronous=True)
    except (ValueError, TypeError, ImportError) as error:
        raise click.UsageError(
            f"{address!r} needs Gateway's credentials: {printable(error)}. Set gateway.address and "
            "gateway.auth in Dask's configuration, or DASK_GATEWAY__ADDRESS."
        ) from None
    name = urlparse(address).path.strip("/")
    try:
        async with gateway:
            report = await asyncio.wait_for(gateway.get_cluster(name), seconds)
    except Exception as error:
        why = printable(error) or "timed out"
        raise ConnectionError(f"cannot get {name!r} from {gateway.address}: {why}") from None
    if report.status.name != "RUNNING" or report.security is None:
        raise ConnectionError(f"the Gateway cluster {name!r} is {report.status.name.lower()}")
    security: Security = report.security
    return security
