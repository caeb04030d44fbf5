"""Ports and interfaces for a framework's own sockets, which use the worker's address."""

from __future__ import annotations

import functools
import ipaddress
import socket
import sys

import psutil


def reserve_port(host: str) -> tuple[int, socket.socket]:
    """A free port, and the socket to close when its server has had the time to bind it.

    On Linux a server can bind a port that a non-listening socket holds with ``SO_REUSEADDR``, and
    meanwhile the kernel does not hand that port out as a free one.
    """
    holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    port = holder.getsockname()[1]
    if sys.platform != "linux":
        holder.close()
    return port, holder


@functools.cache
def interface_of(host: str) -> str | None:
    """The name of the network interface that has this address."""
    own = str(socket.getaddrinfo(host, None)[0][4][0]).partition("%")[0]
    if ":" not in own and ipaddress.ip_address(own).is_loopback:
        own = "127.0.0.1"  # The interface lists only this one of its many addresses.
    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address.partition("%")[0] == own for one in addresses):
            return name
    return None
