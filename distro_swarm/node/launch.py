"""Builds a real node from a user's choices. torch and hivemind are imported only when those are sound."""

import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from ..core.config import Config
from ..net.link_scheduler import LinkScheduler
from ..protocol.address import Address, Endpoint
from ..protocol.admission import Pass, Token
from ..protocol.errors import FormatError, UserError
from ..protocol.reports import Report
from ..store.home import Home
from ..transport.choice import open_transport
from ..transport.listen import Placement, claim_port, default_listen
from .node import Extras, Node
from .worker.chores import Chores
from .worker.interface import Worker

BOOTSTRAP_PORT = 31337
DEFAULT_WAIT_SECONDS = 90


@dataclass(frozen=True)
class Network:
    seeds: tuple[Address, ...] = ()
    listen: Endpoint | None = None
    announce: tuple[Endpoint, ...] = ()
    port_map: bool = True
    wait_seconds: float = DEFAULT_WAIT_SECONDS
    max_upload: float | None = None  # bytes a second
    max_download: float | None = None
    token: Token | None = None
    transport: str | None = None  # hivemind or libp2p
    hub: bool | None = None  # by default, a bootstrap with no upload cap
    uses_hugging_face: bool = False


def place(home: Home, network: Network, *, is_bootstrap: bool) -> Placement:
    """A node comes back on the port it had, if it can, since that is where others remember it."""
    if network.seeds and all(seed.key == home.identity().key for seed in network.seeds):
        raise UserError(
            f"That address is the node of {home.folder} itself.",
            "Join with another --home, or another address. "
            "If this folder is a copy of that node's, move its identity.key away.",
        )
    noted = re.fullmatch(
        r"([\w.:%-]+) (\d{1,5})", (home.log.fact("listen") or b"").decode("ascii", "replace")
    )
    host, port = noted.groups() if noted and int(noted[2]) < 2**16 else ("", "")  # a damaged hint is no loss
    wanted = network.listen or default_listen(network.seeds, BOOTSTRAP_PORT if is_bootstrap else 0)
    if host and not (network.listen or network.seeds or is_bootstrap) and Endpoint(host, 0).is_loopback:
        wanted = Endpoint(host, 0)
    listen = claim_port(wanted, "--listen", int(port or 0))
    home.log.set_fact("listen", f"{listen.host} {listen.port}".encode())
    return Placement(
        listen,
        network.announce,
        network.port_map,
        is_bootstrap,
        network.seeds,
        relays=not (network.max_upload or network.max_download),
    )


def _admission(home: Home, token: Token | None) -> Pass | None:
    key, manifest = home.identity().key, home.manifest
    if token and manifest and token.invitation.run != manifest.id:
        raise UserError(
            f"That invitation is not for the run in {home.folder}.",
            "Leave it out, or pass --home with a new folder.",
        )
    if token:
        return token.pass_for(key)
    with suppress(FormatError):
        if (stored := Pass.decode(home.log.fact("pass") or b"")).holder == key:
            return stored
    if manifest and manifest.rules.has_invitations and home.is_founder:
        return Token.issue(manifest, home.run_key(), "host", secrets.token_bytes(32)).pass_for(key)
    return None


def build_node(
    home: Home,
    network: Network,
    config: Config,
    worker: Worker | None,
    report: Callable[[Report], None],
    placement: Placement | None = None,
    extras: Extras | None = None,
) -> Node:
    """A command calls `place` itself, so that a busy port does not wait for torch or for the run's data."""
    placement = placement or place(home, network, is_bootstrap=worker is None)
    hub = worker is None and not network.max_upload if network.hub is None else network.hub
    config = replace(config, admission=_admission(home, network.token), hub=hub)
    transport = open_transport(network.transport, home.identity(), home.identity_path, placement)
    traffic = LinkScheduler(network.max_upload, network.max_download)
    extras = extras or Extras()
    if network.uses_hugging_face:
        extras = replace(extras, chores=partial(Chores, uses_hugging_face=True))
    return Node(home, config, placement, transport, worker, report, traffic, network.wait_seconds, extras)
