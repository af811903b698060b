"""Node addresses: the TCP subset of libp2p multiaddrs, direct or through a relay."""

import ipaddress
import re
from dataclasses import dataclass

from .errors import FormatError, UserError
from .identity import key_of, peer_id
from .limits import MAX_ADDRESS_CHARS

_EXAMPLE = "/ip4/203.0.113.7/tcp/31337/p2p/12D3KooW…"
_HOST_KINDS = ("ip4", "ip6", "dns", "dns4", "dns6")
# What chat programs, mail and terminals put in and around a pasted address.
_DEBRIS = re.compile(r"[\s\\\"'`<>()“”‘’«»\u00ad\u200b-\u200f\u2060\ufeff]")

IP = ipaddress.IPv4Address | ipaddress.IPv6Address


def _as_ip(host: str) -> IP | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_host_name(host: str) -> bool:
    labels = host.removesuffix(".").split(".")
    return (
        len(host) <= 253
        and not labels[-1].isdigit()
        and all(re.fullmatch(r"[a-z0-9_][a-z0-9_-]{0,62}", label) for label in labels)
    )


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int

    @property
    def ip(self) -> IP | None:
        return _as_ip(self.host)

    @property
    def is_loopback(self) -> bool:
        return self.ip.is_loopback if self.ip else self.host == "localhost"

    @property
    def multiaddr(self) -> str:
        return f"/{f'ip{self.ip.version}' if self.ip else 'dns'}/{self.host}/tcp/{self.port}"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Address:
    endpoint: Endpoint  # the relay's, if there is one
    key: bytes
    relay: bytes | None = None

    def __str__(self) -> str:
        via = f"/p2p/{peer_id(self.relay)}/p2p-circuit" if self.relay else ""
        return f"{self.endpoint.multiaddr}{via}/p2p/{peer_id(self.key)}"


def _endpoint(host: str, port: str, lowest_port: int) -> Endpoint:
    host = host.removeprefix("[").removesuffix("]").lower()
    ip = _as_ip(host)
    if "%" in host or not (ip or _is_host_name(host)):
        raise FormatError(f"{host!r} is neither an IP address nor a host name")
    if not (re.fullmatch(r"[0-9]{1,5}", port) and lowest_port <= int(port) <= 65535):
        raise FormatError(f"the port {port!r} is not a number from {lowest_port} to 65535")
    return Endpoint(str(ip or host), int(port))


def _key(text: str) -> bytes:
    try:
        return key_of(text)
    except FormatError:
        raise FormatError("the peer id is cut short or mistyped (it has 52 characters)") from None


def decode_address(text: str) -> Address:
    """The host decides between IPv4, IPv6 and DNS, whatever its label says."""
    if len(text) > MAX_ADDRESS_CHARS:
        raise FormatError(f"it is longer than {MAX_ADDRESS_CHARS} characters")
    parts = text.strip("/").split("/")
    labels = [part.lower() for part in parts]
    if len(parts) < 4 or labels[0] not in (*_HOST_KINDS, "ip", "ipv4", "ipv6"):
        raise FormatError("it does not start with /ip4/, /ip6/ or /dns/, a host and a port")
    if labels[2] != "tcp":
        raise FormatError("only /tcp/ addresses are supported")
    endpoint = _endpoint(parts[1], parts[3], lowest_port=1)
    if endpoint.ip and endpoint.ip.is_unspecified:
        raise FormatError(f"{endpoint.host} means 'every interface' to a listener, and cannot be dialled")
    match labels[4:]:
        case ["p2p" | "ipfs", _]:
            return Address(endpoint, _key(parts[5]))
        case ["p2p", _, "p2p-circuit", "p2p", _]:
            return Address(endpoint, _key(parts[8]), relay=_key(parts[5]))
    raise FormatError("it does not end with /p2p/ and a peer id")


def parse_addresses(words: list[str]) -> list[Address]:
    """Addresses as people paste them: quoted, wrapped, split by the shell, or with the command in front."""
    text = " ".join(words)
    if len(text) > 64 * MAX_ADDRESS_CHARS:
        raise UserError("That is too much text for a list of addresses.", f"Each looks like {_EXAMPLE}.")
    text = _DEBRIS.sub("", re.sub(r"^.*?distro-peer\s+join\b", "", text, flags=re.DOTALL))
    addresses = []
    for one in re.split(r"(?i)(?<=\w{52})[,;]?(?=/(?:ip|ipv?[46]|dns[46]?)/)", text):
        try:
            addresses.append(decode_address(one.rstrip(".,;")))
        except FormatError as error:
            raise UserError(
                f"{one[:160]!r} is not a node address: {error}.",
                f"Copy the whole address that the host printed; it looks like {_EXAMPLE}",
            ) from None
    return list(dict.fromkeys(addresses))


def parse_endpoint(text: str, flag: str, *, lowest_port: int = 0) -> Endpoint:
    host, colon, port = _DEBRIS.sub("", text[:MAX_ADDRESS_CHARS]).rpartition(":")
    try:
        if not colon:
            raise FormatError("it has no colon")
        return _endpoint(host or "0.0.0.0", port, lowest_port)
    except FormatError as error:
        raise UserError(
            f"{flag} {text[:160]!r} is not HOST:PORT: {error}.",
            "Write it like 0.0.0.0:31337, [::1]:31337 or example.org:31337.",
        ) from None
