"""Finding addresses at which a job's machines reach each other."""

import ipaddress
import json
import os
import socket
from typing import TYPE_CHECKING, Any

import psutil

from accel.errors import SettingsError

if TYPE_CHECKING:
    from torch.distributed import Store

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def is_loopback(host: str) -> bool:
    """Whether `host` is written as a loopback address. Nothing is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() in ("localhost", "localhost.localdomain")


def address_towards(host: str | None) -> str | None:
    """This machine's address on its route to `host`. None if there is no route, or it is loopback."""
    if not host:
        return None
    try:
        routes = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return None
    for family, kind, _, _, destination in routes:
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(destination)  # Only consults the routing table: a UDP socket sends nothing yet.
                address = probe.getsockname()[0]
        except OSError:
            continue
        return None if is_loopback(address) else address
    return None


def exchange(store: "Store", topic: str, rank: int, size: int, value: Any) -> list[Any]:
    """Every rank's JSON value, through a torch store, before there is a process group."""
    keys = [f"accel/{topic}/{other}" for other in range(size)]
    store.set(keys[rank], json.dumps(value))
    values = [json.loads(text) for text in store.multi_get(keys)]
    # The store ends with rank 0, which may raise over what it has read.
    store.set(f"{keys[rank]}/read", "")
    if rank == 0:
        store.wait([f"{key}/read" for key in keys])
    return values


def choose_interface(store: "Store", rank: int, size: int, master: str | None) -> None:
    """gloo listens on the address of the machine's name. Where that is loopback, give it a real interface."""
    own = address_towards(master)
    # The master's own name may be loopback there, so it goes by the other machines' addresses.
    known = [address for address in exchange(store, "address", rank, size, own) if address]
    if not known or os.environ.get(INTERFACE_VARIABLE) or address_towards(socket.gethostname()):
        return
    own = own or address_towards(known[0])
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == own for entry in addresses):
            os.environ[INTERFACE_VARIABLE] = interface
            return
    raise SettingsError(
        f"This machine's name, {socket.gethostname()}, has no address that other machines can reach, and no "
        f"interface was found that reaches {known[0]}. Set {INTERFACE_VARIABLE} to the interface to use."
    )
