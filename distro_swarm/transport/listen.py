"""Where a node listens, what it tells others, and which addresses it will dial."""

import errno
import socket
import sys
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import psutil

from ..protocol.address import Address, Endpoint
from ..protocol.errors import UserError


@dataclass(frozen=True)
class Placement:
    listen: Endpoint  # as `claim_port` returned it, so that its port stays reserved
    announce: tuple[Endpoint, ...] = ()
    port_map: bool = True
    is_bootstrap: bool = False
    seeds: tuple[Address, ...] = ()
    relays: bool = True  # for others, if it is public; no traffic cap counts that

    @property
    def sockets(self) -> list[Endpoint]:
        if self.listen.host in ("0.0.0.0", "::"):
            return [Endpoint(host, self.listen.port) for host in ("0.0.0.0", "::")]
        return [self.listen]

    @property
    def maps_port(self) -> bool:
        return self.port_map and not self.listen.is_loopback

    def endpoints(self) -> list[Endpoint]:
        if len(self.sockets) == 1:
            return [*self.announce, self.listen]
        found = [
            Endpoint(address.address, self.listen.port)
            for addresses in psutil.net_if_addrs().values()
            for address in addresses
            if address.family in (socket.AF_INET, socket.AF_INET6) and "%" not in address.address
        ]
        return [*self.announce, *(one for one in found if one.ip and not one.ip.is_link_local)]

    @property
    def is_public(self) -> bool:
        """A global IPv6 address proves nothing: home routers block inbound connections to it."""
        has_global = any(one.ip and one.ip.version == 4 and one.ip.is_global for one in self.endpoints())
        return self.is_bootstrap or self.listen.is_loopback or bool(self.announce) or has_global

    def ranked(self, addresses: Iterable[Address]) -> list[Address]:
        """Those that most others can reach come first.

        A relay is known to work. A home's global address may only be where its router was seen.
        """

        def remoteness(address: Address) -> tuple[int, int]:
            endpoint, ip = address.endpoint, address.endpoint.ip
            if endpoint in self.announce and not address.relay:
                return 0, self.announce.index(endpoint)
            is_global = ip is None or ip.is_global
            kind = 4 if endpoint.is_loopback else 1 if address.relay else 2 if is_global else 3
            return kind, ip.version if ip else 0

        return sorted(dict.fromkeys(addresses), key=remoteness)

    def may_dial(self, endpoint: Endpoint) -> bool:
        """For resolved addresses that strangers name. A node on loopback stays there; others stay off it."""
        ip = endpoint.ip
        if (
            ip is None
            or ip.is_multicast
            or ip.is_link_local
            or ip.is_unspecified
            or getattr(ip, "ipv4_mapped", None)
        ):
            return False
        if ip.is_loopback:
            return self.listen.is_loopback or any(seed.endpoint.is_loopback for seed in self.seeds)
        return not self.listen.is_loopback or any(not seed.endpoint.is_loopback for seed in self.seeds)


def default_listen(seeds: Sequence[Address], port: int) -> Endpoint:
    if seeds and all(seed.endpoint.is_loopback for seed in seeds):
        return Endpoint("::1" if seeds[0].endpoint.host == "::1" else "127.0.0.1", 0)
    return Endpoint("0.0.0.0", port)


def claim_port(endpoint: Endpoint, flag: str, preferred: int = 0) -> Endpoint:
    """Checks by binding, since go-libp2p would share a busy port. For port 0, tries `preferred` first.

    Minutes may pass before anything listens there, or hours in a pause. So on Linux the port stays bound
    for as long as the result is kept, and the system gives it to no other socket that asks for any port.
    """
    if preferred and not endpoint.port:
        with suppress(UserError):
            return claim_port(Endpoint(endpoint.host, preferred), flag)
    try:
        family, _, _, _, (host, *_) = socket.getaddrinfo(endpoint.host, 0, type=socket.SOCK_STREAM)[0]
        with ExitStack() as opened:
            probe = opened.enter_context(socket.socket(family))
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, endpoint.port))
            claimed = Endpoint(str(host), probe.getsockname()[1])
            if sys.platform == "linux":  # elsewhere it would keep this node's own listener out too
                weakref.finalize(claimed, opened.pop_all().close)
            return claimed
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            cause, remedy = "another program is using that port", f"Stop it, or pass {flag} with another port"
        elif error.errno == errno.EACCES:
            cause, remedy = "ports below 1024 need privileges", f"Pass {flag} with a higher port"
        else:
            cause, remedy = "that is not an address of this machine", f"Pass {flag} 0.0.0.0:{endpoint.port}"
        raise UserError(
            f"Cannot listen on {endpoint}: {cause}.", f"{remedy} (port 0 picks a free one)."
        ) from None
