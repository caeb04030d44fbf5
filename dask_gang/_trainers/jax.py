"""Makes the processes of a run's ranks one JAX system."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distributed.comm import get_address_host

from dask_gang._errors import GangError
from dask_gang._trainers.network import reserve_port
from dask_gang._trainers.torch import GroupHost


@contextmanager
def jax_group(link: GroupHost, options: dict[str, Any]) -> Iterator[None]:
    """Join the ranks' JAX system. A process can join only once, so it stays up for later runs."""
    try:
        import jax
    except ImportError as error:
        raise ImportError(
            f"jax_group needs JAX on worker {link.worker.address}: pip install jax"
        ) from error

    own = link.worker.ip.strip("[]")
    port, holder = reserve_port(own)
    with holder:
        told = link.meet("jax_group()", (port, jax.distributed.is_initialized()))
        ports, have_joined = zip(*told, strict=True)
        if not any(have_joined):
            _join(jax, link, own, ports[0], options)
        elif not all(have_joined):
            raise GangError("some ranks have called jax.distributed.initialize(), and others not")
    try:
        yield
    except Exception:
        atexit.register(_skip_shutdown_after_error)
        raise


def _join(jax: Any, link: GroupHost, own: str, port: int, options: dict[str, Any]) -> None:
    def endpoint(host: str) -> str:
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    defaults: dict[str, Any] = {"coordinator_bind_address": endpoint(own)}
    # Otherwise each rank would take every GPU of its host.
    if os.environ["LOCAL_WORLD_SIZE"] != "1":
        defaults["local_device_ids"] = [int(os.environ["LOCAL_RANK"])]
    jax.distributed.initialize(
        endpoint(get_address_host(link.members[0]).strip("[]")),
        len(link.members),
        link.index,
        cluster_detection_method="deactivate",
        **{**defaults, **options},
    )
    if jax.config.jax_cpu_collectives_implementation == "gloo":
        _choose_gloo_interface()


def _choose_gloo_interface() -> None:
    """Make JAX's CPU collectives use ``GLOO_SOCKET_IFNAME``.

    JAX has no option for that, and takes the address of the host's name, which may be loopback.
    """
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def make_client() -> Any:
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0] or None
        client = distributed.global_state.client
        gloo = _jax.make_gloo_tcp_collectives(distributed_client=client, interface=interface)
        return xla_bridge.make_cpu_client(gloo)

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def _skip_shutdown_after_error() -> None:
    """Exit at once if an exception has ended the script.

    JAX's exit handler would wait for all ranks, while those wait in a collective for this one.
    """
    if hasattr(sys, "last_value"):  # An exception has ended the script.
        sys.stdout.flush()
        os._exit(1)
