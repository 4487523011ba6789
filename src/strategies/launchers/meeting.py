"""How ranks that are running find each other: the store, the network interface and the default process group."""

import ipaddress
import os
import socket
import struct
import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from ...errors import MisconfigurationException, RankError
from ...plugins.environments import ClusterEnvironment, TorchElasticEnvironment

_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address


def meet(
    environment: ClusterEnvironment,
    backend: str | None,
    num_nodes: int,
    timeout: timedelta | None,
    device: torch.device | None = None,
) -> None:
    """Start the default process group, bound to `device` if one is given."""
    rank = environment.global_rank()
    size = environment.world_size()
    address = environment.main_address
    if size > 1 and environment.main_port == 0:
        raise MisconfigurationException(
            "LOCAL_RANK says that the ranks were started from outside, but they cannot find each other without "
            "MASTER_PORT. Set it and MASTER_ADDR, or unset LOCAL_RANK."
        )
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(environment.main_port))
    store = None
    patience = timeout or default_pg_timeout
    if num_nodes > 1 or TorchElasticEnvironment.detect():
        store = next(dist.rendezvous("env://", rank, size, timeout=patience))[0]  # type: ignore[attr-defined]
        store = _of_this_attempt(store, rank, size, patience)
    if sys.platform == "linux":
        is_local = address in ("127.0.0.1", "localhost")  # the host's own name need not resolve
        if num_nodes > 1:
            interface = _interface_to_nodes(store, rank, size, address)
        elif is_local:
            interface = "lo"
        else:
            interface = None
        if interface:
            os.environ.setdefault(_GLOO_INTERFACE, interface)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=device)


def _of_this_attempt(store: Any, rank: int, size: int, patience: timedelta) -> Any:
    """torchrun's store outlives its workers, and holds the addresses of the dead ones.

    Its restart count cannot tell attempts apart, as each agent counts only its own failures. So rank zero numbers the
    attempt, and each other rank asks for that number under a ticket that no earlier worker can have had.
    """
    if rank:
        attempt = store.get(f"fulmen/answer/{store.add('fulmen/tickets', 1)}").decode()
        store.add(f"fulmen/joined/{attempt}", 1)
    else:
        attempt = str(store.add("fulmen/attempts", 1))
        answered = 0
        deadline = time.monotonic() + patience.total_seconds()
        while (joined := store.add(f"fulmen/joined/{attempt}", 0) + 1) < size:
            if time.monotonic() > deadline:
                raise RankError(f"Only {joined} of {size} ranks came within {patience}. See the output of the others.")
            for _ in range(store.add("fulmen/tickets", 0) - answered):
                store.set(f"fulmen/answer/{(answered := answered + 1)}", attempt)
            time.sleep(0.01)
    return dist.PrefixStore(f"fulmen/attempt/{attempt}", store)  # type: ignore[attr-defined]


def _interface_to_nodes(store: Any, rank: int, size: int, main_address: str) -> str | None:
    """Gloo, which every run needs beside NCCL, listens where the host's name points. That is often loopback."""
    own = _source_towards(main_address)
    if rank == size - 1:
        store.set("far address", own or "")
    if named := _named_for_nccl():
        return named
    with suppress(OSError):
        if not any(_is_loopback(str(found[4][0])) for found in socket.getaddrinfo(socket.gethostname(), None)):
            return None
    if own and _is_loopback(own):  # this is the main node, and knows itself only by loopback
        own = _source_towards(store.get("far address").decode())
    return next((name for name, address in _interfaces().items() if address == own), None)


def _named_for_nccl() -> str | None:
    """NCCL's variable holds prefixes, or after `=` whole names. After `^` it only excludes."""
    given = os.environ.get("NCCL_SOCKET_IFNAME", "")
    if given[:1] not in "^":
        for wanted in filter(None, given.removeprefix("=").split(",")):
            for name in _interfaces():
                if name == wanted or (name.startswith(wanted) and given[0] != "="):
                    return name
    return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _source_towards(host: str) -> str | None:
    """This machine's IPv4 address on the route to a host. Connecting a datagram socket sends nothing."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])
    return None


def _interfaces() -> dict[str, str]:
    import fcntl

    found = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no address
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                found[name] = socket.inet_ntoa(answer[20:24])
    return found
